"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from markdown_it import MarkdownIt

REPOSITORY = Path(__file__).resolve().parents[2]
PAGES = sorted(page for glob in ("*.md", "docs/**/*.md", "recipes/**/*.md") for page in REPOSITORY.glob(glob))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    urls = (urlsplit(url) for part in parts if (url := part.attrGet("href") or part.attrGet("src")))
    return [url for url in urls if not url.scheme]


def destination(page, link):
    return (page.parent / unquote(link.path)).resolve() if link.path else page


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    for index, token in enumerate(found):
        if token.type == "heading_open":
            title = "".join(part.content for part in found[index + 1].children)
            yield re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def broken_links(page):
    for link in links(page):
        file = destination(page, link)
        if not file.exists() or (link.fragment and unquote(link.fragment) not in anchors(file)):
            yield link.geturl()


def test_every_link_resolves():
    assert [f"{page.relative_to(REPOSITORY)}: {link}" for page in PAGES for link in broken_links(page)] == []


def test_a_link_leads_to_every_page():
    linked = {destination(page, link) for page in PAGES for link in links(page) if link.path}
    assert set(PAGES) - linked == {REPOSITORY / "README.md"}


def test_a_missing_file_picture_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A card's `matrix.json`\n\n[a](#a-cards-matrixjson) [b](https://example.com/x) `[c](code)`\n\n"
        "| x |\n| - |\n| [d](gone.md) |\n\n![e](gone.png) [f](page.md#gone)\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.png", "page.md#gone"]
