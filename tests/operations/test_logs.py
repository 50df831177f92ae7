import logging
import os
import sys

import pytest

from fabricd.logs import start_logging


@pytest.mark.parametrize(("journal", "prefix"), [(True, "<4>"), (False, "fabricd: ")])
def test_event_is_one_line_whatever_its_text(monkeypatch, tmp_path, journal, prefix):
    with (tmp_path / "log").open("w+") as log:
        stream = os.fstat(log.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{stream.st_dev}:{stream.st_ino + (not journal)}")
        monkeypatch.setattr(sys, "stderr", log)
        monkeypatch.setattr(logging.root, "handlers", [])
        monkeypatch.setattr(logging.root, "level", logging.root.level)
        start_logging()
        logging.warning("peer said %s", "no\n<0>forged \x1b[2J")
        log.seek(0)
        assert log.read() == prefix + r"peer said no\n<0>forged \x1b[2J" + "\n"
