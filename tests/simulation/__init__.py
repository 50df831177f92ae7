"""The real core on virtual time, under faults that a seed chooses. See docs/internals/testing.md."""
