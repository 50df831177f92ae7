"""Reaches the daemon on its control socket, and starts a private daemon where none is set up.

`control` sends requests. `private` configures and starts private daemons, for the SDK and for `fabricctl`
alike. `on_demand` shares one private daemon among a user's programs, and `supervisor` stops that daemon after
the last of them has exited.
"""
