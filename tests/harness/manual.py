"""Reads the example with which a page of the guide starts, so that a test can run it as a reader would.

The example is all that stands above the page's second heading. A block of code whose first line is a comment
with a file's name is that file. In a `console` block, `$` or `HOST$` starts a command, and its output
follows.
"""

import re
from typing import NamedTuple

from harness.ctl import ROOT

GUIDE = ROOT / "docs/guide"
FILE = re.compile(r"(?ms)^```\w+\n((?:#|/\*) ([\w.]+)(?: \*/)?\n.*?)^```")
CONSOLE = re.compile(r"(?ms)^```console\n(.*?)^```")
COMMAND = re.compile(r"(?ms)^(\w*)\$ ([^\n]*)\n(.*?)(?=^\w*\$ |\Z)")


class Command(NamedTuple):
    host: str
    line: str
    output: str


class Example:
    def __init__(self, page):
        text = (GUIDE / page).read_text().partition("\n## ")[0]
        self.files = {name: content for content, name in FILE.findall(text)}
        self.commands = [
            Command(*found) for block in CONSOLE.findall(text) for found in COMMAND.findall(block)
        ]
        assert any(command.output for command in self.commands), f"{page} starts with no example"

    def save_files(self, folder):
        for name, content in self.files.items():
            (folder / name).write_text(content)
