"""The failures that the daemon reports in one line, and `die` for those that it cannot survive."""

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
    """Exit at once. Going on from an unforeseen state could lose messages without anyone being told."""
    try:
        logging.getLogger(__name__).critical("stopping on an internal error: %r", error, exc_info=error)
    finally:
        os._exit(os.EX_SOFTWARE)
