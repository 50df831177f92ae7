"""The kinds of rail, which turn a NIC into links. `base` is their interface to the network.

- `tcp` listens and dials. `tcp_probe` carries its handshakes, `pending` limits them, and `tcp_link` moves
  frames. `tcp_congestion` keeps BBR off short paths, and `tcp_info` reads the kernel's counters.
  `lent_socket` watches the sockets of direct links.
- `udp` is built from `udp_wire`, `udp_socket` and `udp_batch`. It shares `datagrams` with the `ud` rail.
- `verbs` has the RDMA rails, `ud` and `rc`.
- `ip` is what TCP and UDP share. `netlink`, `nics`, `routing` and `discovery` find NICs and routes.
"""
