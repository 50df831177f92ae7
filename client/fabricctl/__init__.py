"""The `fabricctl` command."""
