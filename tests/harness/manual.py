"""Reads the manual, and the source that the manual speaks of."""

import re
from functools import cache
from typing import NamedTuple

from harness.ctl import ROOT

GUIDE = ROOT / "docs/guide"
SOURCE_FOLDERS = "benchmarks", "client", "daemon", "deploy", "examples", "fabric", "systemd", "tests", "tools"
BUILT = ".pyc", ".so"
FILE = re.compile(r"(?ms)^```\w+\n((?:#|/\*) ([\w.]+)(?: \*/)?\n.*?)^```")
CONSOLE = re.compile(r"(?ms)^```console\n(.*?)^```")
COMMAND = re.compile(r"(?ms)^(\w*)\$ ([^\n]*)\n(.*?)(?=^\w*\$ |\Z)")


def prose(page):
    """A page's text, without its blocks of code."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


@cache
def sources():
    files = (file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*"))
    return [file for file in files if file.is_file() and file.suffix not in BUILT]


class Command(NamedTuple):
    host: str
    line: str
    output: str


class Example:
    """The example with which a page of the guide starts, for a test to run as a reader would.

    It is all that stands above the page's second heading. A block of code whose first line is a comment with
    a file's name is that file. In a `console` block, `$` or `HOST$` starts a command, and its output follows.
    """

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
