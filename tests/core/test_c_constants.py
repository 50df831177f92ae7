"""The client library is compiled with the daemon's numbers."""

import runpy
from pathlib import Path

TOOL = Path(__file__).parents[2] / "tools/c_constants.py"


def test_the_generated_header_is_up_to_date(monkeypatch):
    monkeypatch.syspath_prepend(TOOL.parent)  # so that the tool's change to the path is undone
    tool = runpy.run_path(str(TOOL))
    assert tool["HEADER"].read_text() == tool["header"](), "run tools/c_constants.py"
