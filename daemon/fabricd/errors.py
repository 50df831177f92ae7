"""Failures that the daemon reports in one line, and the one that ends it."""

import logging
import os
from typing import NoReturn


class StartupError(Exception):
    """The daemon cannot start."""


class Refusal(Exception):
    """A client's request is refused. `kind` names the SDK's exception."""

    def __init__(self, message: str, kind: str = "FabricError") -> None:
        super().__init__(message)
        self.kind = kind


def die(error: Exception) -> NoReturn:
    """Carrying on from a state that nobody planned for could lose messages, and nobody would be told."""
    try:
        logging.getLogger(__name__).critical("stopping on an internal error: %r", error, exc_info=error)
    finally:
        os._exit(os.EX_SOFTWARE)
