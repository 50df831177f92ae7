"""What travels between nodes.

- `header` has the kinds and flags of frames, and `frames` encodes them and tracks their payloads.
- `handshake` authenticates a new link, with the proofs of the cluster key in `proofs`.
"""
