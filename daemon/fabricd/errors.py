"""Failures that the daemon reports in one line."""


class StartupError(Exception):
    """The daemon cannot start."""


class Refusal(Exception):
    """A client's request is refused. `kind` names the SDK's exception."""

    def __init__(self, message: str, kind: str = "FabricError") -> None:
        super().__init__(message)
        self.kind = kind
