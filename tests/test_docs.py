import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_files_that_a_newcomer_is_sent_to_exist():
    rows = re.findall(r"(?m)^\| \d+ \| (.*?) \|", (ROOT / "docs" / "architecture.md").read_text())
    assert len(rows) > 12
    for row in rows:
        path = ROOT
        for name in re.findall(r"`(.*?)`", row):
            path = ROOT / name if "/" in name else path.with_name(name)
            assert path.is_file(), path
