"""The protocol of nodefabric, with no I/O and no clock. Private: programs use `nodefabric`."""
