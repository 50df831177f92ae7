"""The files and functions that the manual names are in the source, so that no rename leaves it behind."""

import re
from functools import cache

from harness.ctl import ROOT
from harness.manual import prose, sources

ARCHITECTURE = ROOT / "docs/architecture.md"
PAGES = [ARCHITECTURE, *ROOT.glob("docs/internals/*.md")]
PATH = re.compile(r"[\w/-]+(?:\.(?:py|pyx|c|h)|/)")
NAME = re.compile(r"[A-Za-z_]\w*(?:\.\w+)*(?=(?:\(\))?$)")
FOREIGN = {"Rekey", "Split", "ob1", "fi_av_test", "fi_loopback", "fabtests", "sendself", "MPIX_Comm_revoke"}


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


@cache
def words(file):
    return set(re.findall(r"\w+", file.read_text(errors="replace")))


def files_at(path):
    """A path may leave out its first folders. One that ends with a slash is a folder."""
    return [file for file in sources() if f"/{path}{'' if path.endswith('/') else '$'}" in f"{file}$"]


def test_every_file_exists():
    found = {(page.name, path) for page in PAGES for path in quoted(prose(page)) if PATH.fullmatch(path)}
    assert found
    assert [(page, path) for page, path in found if not files_at(path)] == []


def test_every_name_is_in_the_source():
    files = [*sources(), ROOT / "pyproject.toml"]
    known = FOREIGN.union(*map(words, files), (file.stem for file in files))
    known |= {name.removeprefix("NF_") for name in known}  # the state tables leave it out
    found = {
        (page.name, part)
        for page in PAGES
        for text in quoted(prose(page))
        if (name := NAME.match(text)) and not PATH.fullmatch(text)
        for part in name[0].split(".")
    }
    assert found
    assert [(page, name) for page, name in found if name not in known] == []


def test_each_step_of_a_trace_is_defined_in_the_file_beside_it():
    steps = re.findall(r"(?m)^\| `(\S+/\S+\.\w+)` \| (`.*?`) \|", ARCHITECTURE.read_text())
    assert steps
    for path, functions in steps:
        (file,) = files_at(path)
        for function in quoted(functions):
            owner, _, name = function.rpartition(".")
            start = rf"^(?:cdef )?class {owner}\b(?s:.*?)^    c?p?def" if owner else r"^\w"
            assert re.search(rf"(?m){start}.*\b{name}\(", file.read_text()), f"{path} has no {function}"


def test_the_map_of_the_folders_has_every_package():
    picture = ARCHITECTURE.read_text().partition("## Folders")[2].split("```")[1]
    drawn = set()
    for indent, folders in re.findall(r"(?m)^( *)((?:\S+/ *)+)", picture):
        if not indent:
            parent = ROOT / folders.strip()
        drawn |= {parent / folder for folder in folders.split()} if indent else {parent}
    packages = {file.parent for file in ROOT.glob("[cdf]*/*/*/__init__.py")}
    assert [folder for folder in drawn if not folder.is_dir()] == []
    assert packages - drawn == set()
