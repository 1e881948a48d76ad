"""The manual's links lead somewhere, and so do the source's mentions of the manual."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = ("benchmarks", "bootstrap", "deploy", "docs", "examples")
FOLDERS += ("intellect_node", "node", "sim", "tests", "trainer")
SOURCE_SUFFIXES = (".py", ".toml", ".js", ".html", ".yaml", ".service")

LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w./-]*[\w/]")
MENTIONED_PAGE = re.compile(r"(?<![\w/.-])(docs/[\w-]+\.md)#?([\w-]*)")


def files_ending(*suffixes):
    found = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    found += ROOT.iterdir()
    return sorted(p for p in found if p.suffix in suffixes and "node_modules" not in p.parts)


def name_of(path):
    return str(path.relative_to(ROOT))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def exists(target, anchor=""):
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", prose(target))
    return anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


PAGES = files_ending(".md")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_somewhere(page):
    links = LINK.findall(prose(page))
    broken = [link for link in links if not exists(page.parent / (link[0] or page.name), link[1])]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_path_that_a_page_mentions_exists(page):
    assert [path for path in PATH.findall(page.read_text()) if not exists(ROOT / path)] == []


def test_every_script_that_the_benchmarks_page_names_exists():
    scripts = re.findall(r"`(\w+\.py)\b", (ROOT / "benchmarks" / "README.md").read_text())
    assert scripts
    assert [name for name in scripts if not exists(ROOT / "benchmarks" / name)] == []


def test_every_page_that_the_source_mentions_exists():
    broken = [
        (name_of(file), page)
        for file in [*files_ending(*SOURCE_SUFFIXES), ROOT / "Makefile"]
        for page, anchor in MENTIONED_PAGE.findall(file.read_text(errors="replace"))
        if not exists(ROOT / page, anchor)
    ]
    assert broken == []


def test_the_readme_leads_to_every_page_of_the_manual():
    linked = {ROOT / path for path, _ in LINK.findall(prose(ROOT / "README.md"))}
    assert set(ROOT.glob("docs/*.md")) - linked == set()


def test_the_files_that_a_newcomer_is_sent_to_exist():
    """In the architecture's numbered rows, a bare name is in the folder of the name before it."""
    rows = re.findall(r"(?m)^\| \d+ \| (.*?) \|", (ROOT / "docs" / "architecture.md").read_text())
    assert len(rows) > 12
    for row in rows:
        path = ROOT
        for name in re.findall(r"`(.*?)`", row):
            path = ROOT / name if "/" in name else path.with_name(name)
            assert path.is_file(), path
