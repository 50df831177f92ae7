"""The real core on virtual time, under faults that a seed chooses. docs/testing.md says how to run it."""
