"""Reaching the daemon on its control socket, or starting a private one."""
