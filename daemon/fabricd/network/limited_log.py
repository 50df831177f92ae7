"""A rate-limited log for events that strangers can cause, so that they cannot fill the disk."""

import logging
import time
from typing import Final

PERIOD: Final = 60.0
LINES_PER_PERIOD: Final = 10

log = logging.getLogger(__name__)


class LimitedLog:
    """Logs each distinct line once in a period, and only the first few."""

    def __init__(self) -> None:
        self._since = -PERIOD
        self._seen: set[str] = set()

    def add(self, line: str) -> None:
        now = time.monotonic()
        if now - self._since >= PERIOD:
            self._since = now
            self._seen.clear()
        if line not in self._seen and len(self._seen) < LINES_PER_PERIOD:
            self._seen.add(line)
            last = len(self._seen) == LINES_PER_PERIOD
            log.warning("%s%s", line, " (for a minute, more of these are only counted)" if last else "")
