"""The commands of the control socket, a module for each. `rpc` lets a command ask another daemon."""
