"""The README and the pages in docs/, as tests read them."""

import re
import shlex

from support.checkout import ROOT

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)


def prose(page):
    return _BLOCK.sub("", PAGES[page].read_text())


def blocks(page, language):
    return [text for kind, text in _BLOCK.findall(PAGES[page].read_text()) if kind == language]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def commands(page, program):
    """The arguments of each of its shell lines that starts `program`."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    starts = (re.match(rf" *(?:\./dev run )?{program} (.*?)&?$", line) for line in lines)
    return [shlex.split(start[1], comments=True) for start in starts if start]


def rows(page):
    """Each table row's cells, by their headings."""
    for table in re.findall(r"(?:^ *\|.*\n)+", prose(page), re.M):
        lines = [re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines()]
        headings, _, *body = [[cell.strip() for cell in line] for line in lines]
        yield from (dict(zip(headings, cells, strict=True)) for cells in body)
