"""The `ud` and `rc` rails. Every module here imports without pyverbs; only `library` loads it.

- `rail` is what the two kinds share. `ports` chooses a port, `device` opens it, and `queues` posts work.
- `ud` and `ud_wire` put the datagram layer on one UD queue pair.
- `rc` decides which peers get an RC queue pair, `connection` sets one up, and `rc_pairs` drives them.
- `memlock` estimates locked memory, and `neighbours` resolves RoCE addresses on other threads.
"""
