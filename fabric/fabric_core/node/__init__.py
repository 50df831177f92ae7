"""The daemon's half of the protocol, with no I/O. docs/internals/states.md has the state tables.

- `node` ties the parts together, and `driver` says what it needs of the program that runs it.
- `mailbox` is a local endpoint. `arena` and `bounce_buffers` are its shared memory.
- `peer` is another node, and `directory` binds the names of endpoints on that node to lives.
- `channel` joins a local life to another life. Its halves are `sending` and `receiving`, which use `eager`,
  `egress`, `pending`, `credits` and `flush`.
- `direct` lends direct rings. `direct_links` and `pair` lend direct links.
- `headroom` refuses new work when memory is short, and `states` holds the enums.
"""
