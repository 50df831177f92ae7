"""Log lines, for a terminal or for the journal."""

import logging
import os
import sys
from datetime import datetime
from typing import Final

PRIORITIES: Final = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}  # syslog's


class _Lines(logging.Formatter):
    """One line for each event, whatever a client or a peer has put in its text."""

    def __init__(self, journal: bool, dated: bool) -> None:
        super().__init__()
        self._journal = journal
        self._dated = dated

    def _prefix(self, record: logging.LogRecord) -> str:
        if self._journal:  # the journal adds the time itself
            return f"<{PRIORITIES.get(record.levelno, 2)}>"
        when = datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        return f"{when} fabricd: " if self._dated else "fabricd: "

    def format(self, record: logging.LogRecord) -> str:
        lines = ["".join(char if char.isprintable() else ascii(char)[1:-1] for char in record.getMessage())]
        if record.exc_info:
            lines += self.formatException(record.exc_info).splitlines()
        prefix = self._prefix(record)
        return "\n".join(prefix + line for line in lines)


def start_logging(dated: bool = True) -> None:
    # Compare the stream itself, because a program whose stderr was redirected still inherits the variable.
    stream = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    handler.setFormatter(_Lines(journal, dated))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
