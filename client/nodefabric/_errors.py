"""The SDK's exceptions."""

from typing import Any


class FabricError(Exception):
    """The base of every error of the fabric."""

    __module__ = "nodefabric"


class DaemonUnavailable(FabricError):
    """No daemon answers, or it has gone."""

    __module__ = "nodefabric"


class PeerLost(FabricError):
    """The endpoint at `address` never opened, has ended, or is on a node that was lost."""

    __module__ = "nodefabric"

    def __init__(self, message: str, address: str = "") -> None:
        super().__init__(message)
        self.address = address


class Truncated(FabricError):
    """A message of `size` bytes did not fit the buffer. It is consumed, and the buffer is untouched."""

    __module__ = "nodefabric"

    def __init__(self, message: str, size: int = 0) -> None:
        super().__init__(message)
        self.size = size


class BadObject(FabricError):
    """`recv_object` took a message that holds no object, or an object that cannot be unpickled here.

    The message is consumed, and is kept in `message`.
    """

    __module__ = "nodefabric"

    message: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args  # the message stays in the process that received it


class NameInUse(FabricError):
    """The user has an endpoint of that name open on this node."""

    __module__ = "nodefabric"


class LimitExceeded(FabricError):
    """A stated limit was reached. Nothing was started."""

    __module__ = "nodefabric"


class Cancelled(FabricError):
    """The request was cancelled, or its endpoint closed."""

    __module__ = "nodefabric"
