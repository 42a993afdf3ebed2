"""Runs a manual page's ``python`` blocks, or a script's ``# %%`` cells, in a reader's order."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

_HEADING_OR_FENCE = re.compile(
    r"^#+ (?P<heading>[^\n]+)|^```(?P<language>[^\n]*)\n(?P<code>.*?)^```", re.MULTILINE | re.DOTALL
)
_CELL = re.compile(
    r"^# %% (?P<heading>[^\n]+)\n(?P<code>.*?)(?=^# %% |\Z)", re.MULTILINE | re.DOTALL
)


class Block(NamedTuple):
    page: Path
    heading: str  # the nearest one above
    line: int
    code: str

    def run(self, namespace):
        # The blank lines make a traceback point at the page's own lines.
        exec(compile("\n" * (self.line - 1) + self.code, str(self.page), "exec"), namespace)


def python_blocks(page):
    """The blocks of ``page``, a path from the repository's root."""
    text, heading, blocks = (ROOT / page).read_text(encoding="utf-8"), "", []
    is_script = page.endswith(".py")
    for match in (_CELL if is_script else _HEADING_OR_FENCE).finditer(text):
        heading = match["heading"] or heading
        if is_script or match["language"] == "python":
            line = text.count("\n", 0, match.start("code")) + 1
            blocks.append(Block(ROOT / page, heading, line, match["code"]))
    return blocks


def run_page(page, namespace=None, *, headings=None):
    """Run every block, or those under ``headings``, in one namespace, and return it.

    ``namespace`` holds the names that the page takes for granted, such as ``model``.
    """
    blocks = [b for b in python_blocks(page) if headings is None or b.heading in headings]
    missing = set(headings or ()) - {block.heading for block in blocks}
    assert blocks, f"{page} has no python block to run"
    assert not missing, f"{page} has no python block under {sorted(missing)}"
    namespace = {"__name__": "__main__", **(namespace or {})}
    for block in blocks:
        block.run(namespace)
    return namespace
