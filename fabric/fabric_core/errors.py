"""The exceptions for a peer or a client that misbehaves."""


class ProtocolError(Exception):
    """A peer or a client broke the rules. Its link or endpoint is closed, and nothing else."""


class NotAuthentic(ProtocolError):
    """The data was not made with the key, or was changed on its way."""
