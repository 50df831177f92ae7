"""The daemon's half of the protocol, with no I/O. docs/states.md has its parts and their state tables."""
