"""The daemon: the I/O around `fabric_core`. It is private: run it as `fabricd`.

- `entry` and `main` start the process, and `daemon` builds its parts. `environment`, `keys`, `libcrypto`,
  `sandbox`, `listener`, `logs`, `signals` and `systemd` serve start-up and shutdown.
- `pump` moves every message, between the clients' `rings` and the links. `syscalls` has its system calls.
- `rails` makes links, and `network` decides which to dial. `notes` carries messages between daemons.
- `server` runs the control socket and its `commands`. `quota` and `lingering` limit what a caller costs.
- `clients` opens endpoints, `lending` passes them direct links, and `accounting` counts their traffic.
- `metrics` serves Prometheus, and `restart` replaces the daemon while jobs run.
"""
