"""Replaces the daemon's code and config in place, while its clients carry on.

1. `command` runs the installed program as a child. There `check` and `peers` say whether it can take over.
2. The daemon closes its links with no GOODBYE, writes a `handover`, and executes that program.
3. The new daemon reads the handover, dials its peers, and answers the `restart` request.

When systemd restarts the service, the old process exits instead, and `store` carries the handover.
"""
