"""An endpoint: its attachment to the daemon, and its blocking and asyncio interfaces."""
