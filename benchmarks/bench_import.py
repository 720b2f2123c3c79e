"""What `import torchsparse_ext` adds to `import torch`, in a new process."""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

import torchsparse_ext as tsx

PACKAGE, ROUNDS = Path(tsx.__file__).parent, 5
SCRIPT = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
import torchsparse_ext
print(middle - start, perf_counter() - middle, torchsparse_ext.__version__)
"""


def seconds_to_import():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=PACKAGE.parent, text=True)
    of_torch, of_ours, version = printed.split()
    assert version == tsx.__version__
    return float(of_torch), float(of_ours)


def bench_import(benchmark):
    """The time in the table is the whole process's; the two imports are timed inside it."""
    compileall.compile_dir(PACKAGE, quiet=1)  # as pip does when it installs
    samples = []
    benchmark.group = "import"
    benchmark.pedantic(lambda: samples.append(seconds_to_import()), rounds=ROUNDS)
    of_torch, of_ours = map(statistics.median, zip(*samples, strict=True))
    facts = {"import torch": f"{of_torch:.2f} s", "then ours": f"{of_ours:.3f} s"}
    benchmark.extra_info.update(
        row="A new process", column=None, peers={}, seconds_at_ceiling=None, facts=facts
    )
