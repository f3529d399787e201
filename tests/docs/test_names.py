"""What the docs show keeps working."""

import pkgutil
import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PAGES = [*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")]
NAME = re.compile(r"`(layerdiff(?:_\w+)?(?:\.\w+)+)`")
NAMES = {name for page in PAGES for name in NAME.findall(page.read_text("utf-8"))}


@pytest.mark.parametrize("name", sorted(NAMES - {"layerdiff.db"}))
def test_a_name_in_the_docs_can_be_imported(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_to_a_page_and_its_heading(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target}#{anchor}"
