"""The daemon: the I/O around `fabric_core`. Private: run it as `fabricd`."""
