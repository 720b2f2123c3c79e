"""The package's structure: imports point down the table in docs/architecture.md, with no cycle."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "torchsparse_ext"
# Test folders that cut across the packages.
CROSS_CUTTING = {
    "sweep",
    *("csrc", "emulation", "end_to_end", "fixtures", "gpu", "hardening", "project", "release"),
}


def table_rows():
    """Return the row of each top-level module or package."""
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    section = page.split("\n## Packages\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"\w+", cell)}


def import_graph():
    """Map each module to those it imports, even inside a function or for type checking only."""
    paths = {}
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        paths[parts[:-1] if parts[-1] == "__init__" else parts] = path
    del paths[()]  # the package itself gathers the public names
    graph = {}
    for module, path in paths.items():
        graph[module], folder = set(), path.relative_to(PACKAGE).parts[:-1]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = folder[: len(folder) - node.level + 1]
                source += tuple(node.module.split(".")) if node.module else ()
                for alias in node.names:
                    target = (*source, alias.name) if (*source, alias.name) in paths else source
                    graph[module] |= {target} - {()}
    return graph


def test_the_table_lists_every_package():
    assert set(table_rows()) == {module[0] for module in import_graph()}


def test_imports_point_down_the_table():
    rows, graph = table_rows(), import_graph()
    assert ("nn", "sparse") in graph["nn", "kinds", "linear"]
    assert not [
        (module, target)
        for module, targets in graph.items()
        for target in targets
        if target[0] != module[0] and rows[target[0]] <= rows[module[0]]
    ]


def test_no_modules_import_each_other_in_a_cycle():
    graph = import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_the_tests_mirror_the_source():
    def folders(root):
        return {path.name for path in root.iterdir() if path.is_dir()} - {"__pycache__"}

    assert folders(ROOT / "tests") - CROSS_CUTTING == folders(PACKAGE)
    for path in (ROOT / "tests").glob("test_*.py"):
        assert (PACKAGE / path.name.removeprefix("test_")).is_file()
