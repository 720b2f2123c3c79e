"""Runs the benchmarks and prints their tables. Other arguments go to pytest, as in `-k topk`."""

import argparse
import json
import sys
from pathlib import Path

import pytest

from .plot import draw
from .tables import make_tables, rewrite

HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--json", type=Path, default=HERE.parent / "build" / "benchmarks.json",
                        help="where the raw results go")  # fmt: skip
    parser.add_argument("--write-docs", action="store_true",
                        help="put the tables into docs/; run whole files")  # fmt: skip
    options, rest = parser.parse_known_args()

    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.unlink(missing_ok=True)
    names_files = any(Path(argument.partition("::")[0]).exists() for argument in rest)
    status = pytest.main([
        "--quiet", "--config-file", str(HERE / "pytest.ini"), "--benchmark-quiet",
        f"--benchmark-json={options.json}", *rest, *([] if names_files else [str(HERE)]),
    ])  # fmt: skip
    if not options.json.exists() or not options.json.stat().st_size:
        return status

    results = json.loads(options.json.read_text(encoding="utf-8"))
    machine, tables = results["machine_info"]["summary"], make_tables(results)
    print(f"\n{machine}")
    for name, table in tables.items():
        print(f"\n### {name}\n\n{table}")
    if options.write_docs and status == 0:
        for page in (HERE.parent / "docs").glob("*.md"):
            rewrite(page, tables)
        draw(results, HERE.parent / "docs" / "speed-up.png")
    return status


sys.exit(main())
