"""Imports go only down the table of layers in ``docs/contributing.md``."""

import ast
import importlib.util
import re

from tests.support.docs import ROOT

PACKAGE = ROOT / "softtarget_ext"
ENTRY_POINTS = {"__init__", "__main__", "_command"}  # above every layer
NATIVE_MODULE = {"csrc": "_native"}


def rows_of_the_table():
    """The paths in each row's second column, from the top row down."""
    page = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    section = page.split("## The layers\n")[1].split("\n## ")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    return [re.findall(r"`([^`]+)`", row) for row in rows[2:]]


def depths():
    """The row of each file or folder directly in the package. A folder counts as a whole."""
    found = dict.fromkeys(ENTRY_POINTS, -1)
    for depth, paths in enumerate(rows_of_the_table()):
        for path in paths:
            name = re.split(r"[/.]", path)[0]
            found.setdefault(NATIVE_MODULE.get(name, name), depth)
    return found


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_parts(file):
    """The parts of the package that ``file`` imports, inside functions too."""
    package = ".".join(file.relative_to(ROOT).parts[:-1])
    names = []
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    ours = (f"{name}.".split(".") for name in names)
    return {part for root, part, *_ in ours if root == PACKAGE.name}


def test_the_table_lists_every_part_and_nothing_else():
    assert {part_of(file) for file in PACKAGE.rglob("*.py")} == set(depths()) - {"_native"}
    for path in (path for row in rows_of_the_table() for path in row):
        assert (PACKAGE / path).exists() or (ROOT / path).exists(), path


def test_imports_go_only_down_the_table():
    depth = depths()
    upward = [
        f"{file.relative_to(PACKAGE)} imports {part or PACKAGE.name}"
        for file in PACKAGE.rglob("*.py")
        for part in imported_parts(file)
        # A name that is not a part comes from the package's __init__.py.
        if depth.get(part, depth["__init__"]) < depth[part_of(file)]
    ]
    assert upward == []
