"""Reliable links over unreliable datagrams, for the `udp` and `ud` rails.

- `wire` is the interface to a socket or a queue pair, and `buffers` its send buffers.
- `hub` passes each datagram that arrives to its `link` or `handshake`.
- `packet` and `fragments` are the formats, and `sealing` encrypts a datagram.
- A link is made of `send_stream`, `receive_stream`, `flight` (loss detection), `congestion` and `path` (MTU
  discovery).

docs/internals/datagrams.md describes the protocol.
"""
