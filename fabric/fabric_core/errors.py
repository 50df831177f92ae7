"""The core's exceptions for what others do wrong."""


class ProtocolError(Exception):
    """A peer or a client broke the rules. Its link or endpoint is closed, and nothing else."""


class NotAuthentic(ProtocolError):
    """What arrived was not made with the key, or was changed on its way."""
