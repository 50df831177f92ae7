"""Every link in the manual, and every mention of one of its pages in the source, leads somewhere."""

import re

from harness.ctl import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
SOURCE_FOLDERS = "benchmarks", "client", "daemon", "deploy", "examples", "fabric", "systemd", "tests", "tools"
BUILT = ".pyc", ".so"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [target for target in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in target]


def resolves(target, start):
    """`start` is the file in which the link stands."""
    path, _, anchor = target.partition("#")
    file = start.parent / path if path else start
    return file.exists() and (not anchor or anchor in anchors(file))


def test_every_link_and_anchor_resolves():
    found = [(page, target) for page in PAGES for target in links(page)]
    assert found
    assert [f"{page}: {target}" for page, target in found if not resolves(target, page)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / target for target in links(index)}
    assert set(ROOT.glob("docs/**/*.md")) - listed == {index}


def test_every_page_that_the_source_names_exists():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*") if file.is_file()]
    found = [
        (file, target)
        for file in files
        if file.suffix not in BUILT
        for target in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    ]
    assert found
    assert [f"{file}: {target}" for file, target in found if not resolves(target, ROOT / "README.md")] == []
