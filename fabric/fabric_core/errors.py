"""The core's one exception for what others do wrong."""


class ProtocolError(Exception):
    """A peer or a client broke the rules. Its link or endpoint is closed, and nothing else."""
