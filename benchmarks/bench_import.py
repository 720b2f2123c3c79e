"""Times what `import torchsparse_ext` adds to `import torch`, in a new process."""

import compileall
import statistics
import subprocess
import sys
from pathlib import Path

import torchsparse_ext as tsx

PACKAGE, ROUNDS = Path(tsx.__file__).parent, 5
STEPS = ("import torch", "import torchsparse_ext", "from torchsparse_ext import *")
SCRIPT = "from time import perf_counter\n" + "".join(
    f"start = perf_counter(); {step}; print(perf_counter() - start)\n" for step in STEPS
)


def seconds_of_steps():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=PACKAGE.parent, text=True)
    return [float(line) for line in printed.split()]


def bench_import(benchmark):
    """Time a whole process. Its last step loads all the names that are imported on first use."""
    compileall.compile_dir(PACKAGE, quiet=1)  # as pip does when it installs
    samples = []
    benchmark.group = "import"
    benchmark.pedantic(lambda: samples.append(seconds_of_steps()), rounds=ROUNDS)
    facts = {
        f"`{step}`": f"{statistics.median(seconds):.2f} s"
        for step, *seconds in zip(STEPS, *samples, strict=True)
    }
    benchmark.extra_info.update(
        row="A new process", column=None, peers={}, seconds_at_ceiling=None, facts=facts
    )
