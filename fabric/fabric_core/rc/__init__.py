"""Links over reliable-connected (RC) queue pairs, without the verbs calls, which are in `fabricd`.

- `link` carries frames over a `pair`, which is the interface to a queue pair.
- `pins` is the cache of memory registrations.
- `demand` decides when a peer is busy enough for a queue pair.
"""
