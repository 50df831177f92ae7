"""Links over unreliable datagrams, for the `udp` and `ud` rails.

docs/internals/datagrams.md describes the protocol.
"""
