"""The shared memory between a client and its daemon.

- `layout` has the offsets of everything in it, and `records` the kinds and flags of the records.
- `ring` reads and writes records, and keeps those that do not fit in `blocks`.
- `log` reads the log of what a client has sent on direct links.
"""
