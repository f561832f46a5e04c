"""Every relative link in the Markdown files leads somewhere, and no page is lost."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "bundles/*/docs/*.md") for page in ROOT.glob(pattern))


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in re.findall(r"(?m)^#+ (.*)", prose(page))}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## `A`, b\n[x](#a-b) [x](page.md#c) [x](gone.md) [x](https://example.org)\n```\n# c\n```")
    assert list(broken_links(page)) == ["page.md#c", "gone.md"]


def test_the_manual_is_short_and_the_readme_lists_every_page():
    manual = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in manual) < 32_000
    linked = set(re.findall(r"\(docs/(\w+)\.md\)", prose(manual[0]).partition("## Manual")[2]))
    assert {page.stem for page in manual[1:]} - linked == {"index"}
