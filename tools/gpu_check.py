"""Builds, tests and measures the GPU kernels in under 8 minutes, with no network and no .venv.

The results file is rewritten after every stage, so a run that is cut off still leaves one.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement  # installed with pytest

ROOT = Path(__file__).parents[1]
SCRATCH = ROOT / "build" / "gpu-check"
REQUIREMENTS = Path(__file__).with_name("gpu_requirements.txt")
BUDGET_SECONDS = 450  # a step that times out gets 10 more seconds to report
BENCHMARK_SECONDS = 150  # the part of the budget that is reserved for the benchmarks
KEPT_CHARACTERS = 20_000  # of each step's output

# These environment variables would let the checks pass without running the real GPU kernels.
NOT_INHERITED = ("TORCHSPARSE_EXT_BACKEND", "TRITON_INTERPRET")

RUNNING: set[int] = set()

PYTHON = sys.executable
PYTEST = [PYTHON, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
DESCRIBE = """
import json, platform, torch, triton, torchsparse_ext as tsx
print(json.dumps({
    "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
    "python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__,
    "backends": tsx.backend_info()["backends"],
}))
"""


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)


def missing_requirements() -> list[str]:
    def is_met(requirement: Requirement) -> bool:
        try:
            return metadata.version(requirement.name) in requirement.specifier
        except metadata.PackageNotFoundError:
            return False

    lines = [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]
    return [line for line in lines if not is_met(Requirement(line))]


def preparation(wheels: Path) -> list[Step]:
    steps = []
    if missing := missing_requirements():
        if not any(wheels.glob("*.whl")):
            sys.exit(
                f"gpu-check: this Python lacks {', '.join(missing)}, and {wheels} holds no wheels; "
                "run `make gpu-wheels` on a machine with a network, and bring that folder."
            )
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile", "--upgrade"]
        places = [f"--find-links={wheels.resolve()}", f"--target={SCRATCH / 'site'}"]
        steps.append(Step("install", [*pip, *places, *missing]))
    build = [PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"]
    folder = {"TORCHSPARSE_EXT_BUILD_DIR": str(SCRATCH / "ninja")}
    return [
        *steps,
        Step("build", build, variables=folder),
        Step("machine", [PYTHON, "-c", DESCRIBE]),
    ]


def sanitized(tool: str, files: list[str], rehearsal: bool, *options: str) -> Step:
    """Return a compute-sanitizer step. It disables the caching allocator, which hides overruns."""
    beside_nvcc = Path(shutil.which("nvcc") or ".").resolve().with_name("compute-sanitizer")
    program = shutil.which("compute-sanitizer") or str(beside_nvcc)
    quiet = ["--report-api-errors=no", "--target-processes=application-only"]
    # By default it gives up after 10 seconds without a CUDA call; the imports may take longer.
    flags = [f"--tool={tool}", "--error-exitcode=1", "--launch-timeout=0", *quiet, *options]
    command = [*([] if rehearsal else [program, *flags]), *PYTEST, "-m", "sanitized", *files]
    return Step(tool, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def checks(rehearsal: bool) -> list[Step]:
    """Return the test steps. They run in parallel, as they mostly wait for Triton to compile."""
    workers = max(2, min(len(os.sched_getaffinity(0)) - 4, 12))
    for_ops = 2 * workers // 3  # the op suite has the most shapes to compile for
    marked = [*PYTEST, "-m", "gpu"]
    graphs, training = "tests/gpu/test_graphs.py", "tests/gpu/test_training.py"
    others = ["tests/gpu", f"--ignore={graphs}", f"--ignore={training}"]
    # racecheck and synccheck track barriers, which Triton's asynchronous copies do not use.
    ours = ["tests/gpu/test_on_a_card.py"], rehearsal, "--kernel-name=kns=tsx"
    return [
        Step("ops", [*marked, f"--numprocesses={for_ops}", "tests/ops"]),
        Step("kernels", [*marked, f"--numprocesses={workers - for_ops}", *others]),
        Step("graphs", [*PYTEST, graphs]),
        Step("training", [*PYTEST, training]),
        sanitized("memcheck", ["tests/gpu"], rehearsal),
        sanitized("racecheck", *ours),
        sanitized("synccheck", *ours),
    ]


def benchmarks(rehearsal: bool) -> Step:
    """Return the benchmark step, slowest file last so that a timeout still covers every kernel."""
    files = sorted(map(str, (ROOT / "benchmarks" / "gpu").glob("bench_*.py")))
    files.sort(key=lambda file: file.endswith("bench_masked_matmul.py"))
    command = [PYTHON, "-m", "benchmarks", "--json", str(SCRATCH / "benchmarks.json")]
    return Step("benchmarks", [*command, *files, *["--benchmark-disable"] * rehearsal])


def run(step: Step, deadline: float) -> dict[str, Any]:
    """Run a step. At the deadline it gets SIGINT, so that pytest still reports its results."""
    inherited = {k: v for k, v in os.environ.items() if k not in NOT_INHERITED}
    path = filter(None, [str(SCRATCH / "site"), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1", **step.variables}
    start = time.monotonic()
    try:
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=inherited | variables, start_new_session=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
        )  # fmt: skip
    except FileNotFoundError:
        status, output = "failed", f"{step.command[0]} was not found; put it on the PATH."
    else:
        RUNNING.add(process.pid)
        try:
            output, _ = process.communicate(timeout=deadline - start)
            status = "passed" if process.returncode == 0 else "failed"
        except subprocess.TimeoutExpired:
            status, output = "out of time", interrupt(process)
        RUNNING.remove(process.pid)
    seconds = round(time.monotonic() - start, 1)
    print(f"{step.name}: {status} after {seconds} s", flush=True)
    return {"status": status, "seconds": seconds, "output": output[-KEPT_CHARACTERS:]}


def interrupt(process: subprocess.Popen[str]) -> str:
    os.killpg(process.pid, signal.SIGINT)
    try:
        return process.communicate(timeout=10)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.communicate()[0]


def abort(number: int, frame: object) -> None:
    """Kill the running steps and exit. They have their own process groups, so miss our signals."""
    for group in list(RUNNING):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)
    os._exit(128 + number)


def obstacle(machine: dict[str, Any], rehearsal: bool) -> str | None:
    """Return why the checks cannot run on this machine, or None if they can."""
    if rehearsal:
        return "there is a GPU; leave out --rehearse." if machine["gpu"] else None
    if machine["gpu"] is None:
        return "torch sees no GPU; `make gpu-check ARGS=--rehearse` does a dry run without one."
    if not machine["backends"]["native"].get("cuda"):
        return "the extension was built without CUDA; put nvcc on the PATH."
    return None


def check(options: argparse.Namespace, results: dict[str, Any]) -> None:
    deadline = time.monotonic() + BUDGET_SECONDS

    def run_together(steps: list[Step], spare_seconds: float = 0) -> None:
        with ThreadPoolExecutor(1 if options.rehearse else None) as pool:
            outcomes = pool.map(lambda step: run(step, deadline - spare_seconds), steps)
            results["steps"].update(zip((step.name for step in steps), outcomes, strict=True))
        options.results.write_text(json.dumps(results, indent=1))

    for step in preparation(options.wheels):
        run_together([step])
        if results["steps"][step.name]["status"] != "passed":
            return
    results["machine"] = json.loads(results["steps"]["machine"]["output"].splitlines()[-1])
    if reason := obstacle(results["machine"], options.rehearse):
        sys.exit(f"gpu-check: {reason}")

    (measured := SCRATCH / "benchmarks.json").unlink(missing_ok=True)
    tests, timings = (
        [step for step in stage if not options.only or step.name in options.only]
        for stage in (checks(options.rehearse), [benchmarks(options.rehearse)])
    )
    run_together(tests, BENCHMARK_SECONDS if timings and not options.rehearse else 0)
    run_together(timings)
    if not options.rehearse and measured.exists() and measured.stat().st_size:
        results["benchmarks"] = json.loads(measured.read_text())


def main() -> int:
    names = [step.name for step in (*checks(False), benchmarks(False))]
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "build" / "wheels")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "gpu-check.json")
    parser.add_argument("--only", nargs="+", choices=names, help="build, then run just these")
    parser.add_argument("--rehearse", action="store_true", help="dry run with no GPU or timing")
    options = parser.parse_args()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, abort)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"rehearsal": options.rehearse, "steps": {}}
    check(options, results)
    options.results.write_text(json.dumps(results, indent=1))

    failed = [name for name, step in results["steps"].items() if step["status"] != "passed"]
    for name, step in results["steps"].items():
        if name in failed or name == "benchmarks":
            print(f"\n== {name} ==\n{step['output'][-(2000 if name in failed else 9000) :]}")
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'Passed'}. See {options.results}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
