"""Imports the core from its source in place of its compiled modules, with one passage changed if asked."""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path

ROOT = Path(__file__).parents[2] / "fabric"


class Loader(SourceFileLoader):
    """Keeps no bytecode of a changed module."""

    change = ("", "")

    def get_code(self, fullname):
        right, wrong = self.change
        text = Path(self.path).read_text()
        if text.count(right) != 1:
            raise ImportError(f"{self.path} no longer has this once, so update its plant: {right}")
        return compile(text.replace(right, wrong), self.path, "exec")


class Finder:
    def __init__(self, file, change):
        self._file = file
        self._change = change

    def find_spec(self, name, path, target=None):
        source = ROOT / f"{name.replace('.', '/')}.py"
        if not name.startswith("fabric_core.") or not source.exists():
            return None
        if source == ROOT / "fabric_core" / self._file:
            loader = Loader(name, str(source))
            loader.change = self._change
        else:
            loader = SourceFileLoader(name, str(source))
        return ModuleSpec(name, loader, origin=str(source))


def interpret(file="", right="", wrong=""):
    """Call this before anything imports the core."""
    assert "fabric_core.node" not in sys.modules
    assert (ROOT / "fabric_core" / file).exists(), f"the core has no {file}, so update its plant"
    sys.meta_path.insert(0, Finder(file, (right, wrong)))
