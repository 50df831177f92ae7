"""Replaces the daemon's code and config in place, while its clients carry on.

1. `command` runs the installed program as a child, in which `check` says whether it could take over.
2. The daemon closes its links with no goodbye, writes a `handover`, and executes that program.
3. The new daemon reads the handover, dials its peers, and answers the request that began it all.
"""
