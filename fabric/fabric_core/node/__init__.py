"""The daemon's half of the protocol, with no I/O. docs/internals/states.md has its parts and states."""
