"""Every link in the manual, and every mention of one of its pages in the source, leads somewhere."""

import re

from harness.ctl import ROOT
from harness.manual import prose, sources

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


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
    found = [
        (file, target)
        for file in sources()
        for target in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text(errors="replace"))
    ]
    assert found
    assert [f"{file}: {target}" for file, target in found if not resolves(target, ROOT / "README.md")] == []
