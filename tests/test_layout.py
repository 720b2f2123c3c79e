"""The table of packages in docs/architecture.md is complete, and imports point down it."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "torchsparse_ext"


def table_rows():
    """The row of each top-level module or package."""
    section = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("\n## ")[1]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"\w+", cell)}


def modules():
    """Each source file but the package's own __init__, with the parts of its name."""
    for path in PACKAGE.rglob("*.py"):
        if (parts := path.relative_to(PACKAGE).with_suffix("").parts) != ("__init__",):
            yield path, parts


def top_level_imports(path, depth):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names if name != "__version__")


def test_the_table_lists_every_module():
    assert set(table_rows()) == {parts[0] for _, parts in modules()}


def test_no_import_points_up():
    rows = table_rows()
    imports = {
        (".".join(parts), rows[parts[0]], target)
        for path, parts in modules()
        for target in top_level_imports(path, len(parts))
    }
    assert ("nn.linear", rows["nn"], "ops") in imports
    assert not [(source, target) for source, row, target in imports if rows[target] < row]
