"""One module per command. Each holds a click command named `command`."""
