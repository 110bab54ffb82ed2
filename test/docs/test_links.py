import re

import pytest

from support.checkout import ROOT
from support.manual import PAGES, prose, quoted


def links(page):
    return re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in links(page):
        target = (PAGES[page].parent / (file or page)).resolve()
        assert target.exists(), file
        assert not anchor or anchor in anchors(target.name), f"{file}#{anchor}"
    folders = "config|docker|launch|requirements|test|tools"
    paths = [text for text in quoted(prose(page)) if re.fullmatch(rf"({folders})/[\w./@-]*", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    assert {file.removeprefix("docs/") for file, _ in links("README.md")} >= PAGES.keys() - {
        "README.md"
    }
