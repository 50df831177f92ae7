import logging
import os
import re
import sys

import pytest

from fabricd.logs import start_logging


@pytest.mark.parametrize(
    ("journal", "dated", "prefix"),
    [
        (True, True, "<4>"),
        (False, True, r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}[+-]\d\d:\d\d fabricd: "),
        (False, False, "fabricd: "),
    ],
)
def test_event_is_one_line_whatever_its_text(monkeypatch, tmp_path, journal, dated, prefix):
    with (tmp_path / "log").open("w+") as log:
        stream = os.fstat(log.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{stream.st_dev}:{stream.st_ino + (not journal)}")
        monkeypatch.setattr(sys, "stderr", log)
        monkeypatch.setattr(logging.root, "handlers", [])
        monkeypatch.setattr(logging.root, "level", logging.root.level)
        start_logging(dated)
        logging.warning("peer said %s", "no\n<0>forged \x1b[2J")
        log.seek(0)
        assert re.fullmatch(prefix + re.escape(r"peer said no\n<0>forged \x1b[2J") + "\n", log.read())
