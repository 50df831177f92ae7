"""Links over unreliable datagrams, for the `udp` and `ud` rails. docs/datagrams.md describes the protocol."""
