"""The protocol of nodefabric, with no I/O and no clock. It is private: programs use `nodefabric`.

- `node` is the daemon's half of the protocol, and `snapshot` saves a node across a restart.
- `ring` is the shared memory between a client and its daemon, and `control` their control socket.
- `wire` is what travels between nodes, and `trunk` makes one reliable stream of it.
- `datagram` and `rc` are the links over datagrams and RDMA queue pairs, and `crypto` encrypts links.
- `config` reads the daemon's config, and `limits` holds the shared limits and the formats' versions.
- `waits` and `jobs` are the reports behind `fabricctl why` and `fabricctl jobs`.
- `native` is raw memory, a queue, and the clock that drivers use.
"""
