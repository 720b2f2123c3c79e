"""Builds, tests and measures the package on a GPU, with no network and no .venv.

The work is divided into runs of under ten minutes each. A step that fails is recorded, and the
rest go on. The results file is rewritten after every step, and keeps the steps of earlier runs.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement  # installed with pytest

ROOT = Path(__file__).parents[1]
SCRATCH = ROOT / "build" / "gpu-check"
REQUIREMENTS = Path(__file__).with_name("gpu_requirements.txt")
RUN_SECONDS = 570  # building included; a step that times out gets 10 more seconds to report
REHEARSAL_SECONDS = 7200  # Triton's interpreter is far slower than any GPU
KEPT_CHARACTERS = 20_000  # of each step's output

# These environment variables would let the checks pass without running the real GPU kernels.
NOT_INHERITED = ("TORCHSPARSE_EXT_BACKEND", "TRITON_INTERPRET")

# It is installed without its requirements, among which is torch.
ACCELERATE = "accelerate>=1.3"
ON_THE_MOCK = ["-p", "tests.gpu.mock.cuda"]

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
    measurements: Path | None = None  # where a benchmark leaves its results


def missing_requirements() -> list[str]:
    def is_met(requirement: Requirement) -> bool:
        try:
            return metadata.version(requirement.name) in requirement.specifier
        except metadata.PackageNotFoundError:
            return False

    lines = [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]
    return [line for line in (*lines, ACCELERATE) if not is_met(Requirement(line))]


def preparation(wheels: Path, builds: bool = True) -> list[Step]:
    steps = []
    if missing := missing_requirements():
        if not any(wheels.glob("*.whl")):
            sys.exit(
                f"gpu-check: this Python lacks {', '.join(missing)}, and {wheels} holds no wheels; "
                "run `make gpu-wheels` on a machine with a network, and bring that folder."
            )
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile", "--upgrade"]
        pip += [f"--find-links={wheels.resolve()}", f"--target={SCRATCH / 'site'}"]
        if others := [name for name in missing if name != ACCELERATE]:
            steps.append(Step("install", [*pip, *others]))
        if ACCELERATE in missing:
            steps.append(Step("install-accelerate", [*pip, "--no-deps", ACCELERATE]))
    if builds:
        build = [PYTHON, "setup.py", "--quiet", "build_ext", "--inplace"]
        steps.append(Step("build", build, {"TORCHSPARSE_EXT_BUILD_DIR": str(SCRATCH / "ninja")}))
    return [*steps, Step("machine", [PYTHON, "-c", DESCRIBE])]


def sanitized(tool: str, files: list[str], rehearsal: bool, *options: str) -> Step:
    """Return a compute-sanitizer step. It disables the caching allocator, which hides overruns."""
    beside_nvcc = Path(shutil.which("nvcc") or ".").resolve().with_name("compute-sanitizer")
    program = shutil.which("compute-sanitizer") or str(beside_nvcc)
    quiet = ["--report-api-errors=no", "--target-processes=application-only"]
    # By default it gives up after 10 seconds without a CUDA call; the imports may take longer.
    flags = [f"--tool={tool}", "--error-exitcode=1", "--launch-timeout=0", *quiet, *options]
    command = [*PYTEST, *ON_THE_MOCK] if rehearsal else [program, *flags, *PYTEST]
    command += ["-m", "sanitized", *files]
    return Step(tool, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def checks(rehearsal: bool) -> list[Step]:
    """Return the test steps. They run in parallel, as they mostly wait for Triton to compile."""
    workers = max(2, min(len(os.sched_getaffinity(0)) - 4, 12))
    workers *= not rehearsal  # each would load the mock, for a step that runs alone
    for_ops = 2 * workers // 3  # the op suite has the most shapes to compile for
    marked = [*PYTEST, *ON_THE_MOCK * rehearsal, "-m", "gpu"]
    apart = {
        "graphs": ["tests/gpu/test_graphs.py", "tests/gpu/test_no_waiting.py"],
        "training": ["tests/gpu/test_training.py", "tests/gpu/test_kinds.py"],
        "two-gpus": ["tests/gpu/test_data_parallel.py", "tests/gpu/test_device_map.py"],
    }
    others = ["tests/gpu", *(f"--ignore={file}" for files in apart.values() for file in files)]
    # racecheck and synccheck track barriers, which Triton's asynchronous copies do not use.
    ours = ["tests/gpu/test_on_a_card.py"], rehearsal, "--kernel-name=kns=tsx"
    return [
        Step("ops", [*marked, f"--numprocesses={for_ops}", "tests/ops"]),
        Step("kernels", [*marked, f"--numprocesses={workers - for_ops}", *others]),
        *(Step(name, [*marked, *files]) for name, files in apart.items()),
        sanitized("memcheck", ["tests/gpu"], rehearsal),
        sanitized("racecheck", *ours),
        sanitized("synccheck", *ours),
    ]


def benchmark(name: str, file: str, rehearsal: bool, keyword: str = "") -> Step:
    measurements = SCRATCH / f"{name}.json"
    command = [PYTHON, "-m", "benchmarks", "--json", str(measurements), "-k", keyword]
    command += [
        f"benchmarks/gpu/bench_{file}.py",
        *[*ON_THE_MOCK, "--benchmark-disable"] * rehearsal,
    ]
    return Step(name, command, measurements=measurements)


def runs(rehearsal: bool) -> dict[str, list[Step]]:
    """Return the steps of each run. Those that measure go one at a time, the slowest last."""

    def models(*keywords: str) -> list[Step]:
        return [benchmark(k, "models", rehearsal, k.replace("-", " and ")) for k in keywords]

    kernels = ("host_time", "topk_mask", "fake_quantize", "packed_linear", "masked_matmul")
    return {
        "tests": checks(rehearsal),
        "benchmarks": [benchmark(file.replace("_", "-"), file, rehearsal) for file in kernels],
        "generate": models("generate-eager", "generate-compiled"),
        "calibrate": models("calibrate-wanda", "calibrate-gptq", "calibrate-refit"),
        "trainer": models("trainer-pruned", "trainer-int4"),
    }


def run(step: Step, deadline: float) -> dict[str, Any]:
    """Run a step. At the deadline it gets SIGINT, so that pytest still reports its results."""
    inherited = {k: v for k, v in os.environ.items() if k not in NOT_INHERITED}
    path = filter(None, [str(SCRATCH / "site"), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1", **step.variables}
    start = time.monotonic()
    if step.measurements:
        step.measurements.unlink(missing_ok=True)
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
    outcome = {"status": status, "seconds": seconds, "output": output[-KEPT_CHARACTERS:]}
    if step.measurements and step.measurements.exists():
        with suppress(ValueError):  # it is empty if nothing was measured
            outcome["measurements"] = json.loads(step.measurements.read_text())
    return outcome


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
    return None


class Results:
    """The results file. It keeps what earlier runs found, unless just one was a rehearsal."""

    def __init__(self, path: Path, rehearsal: bool) -> None:
        self._path, self._lock = path, threading.Lock()
        self.contents: dict[str, Any] = {"rehearsal": rehearsal, "steps": {}}
        self.latest: dict[str, dict[str, Any]] = {}  # the steps since this process started
        with suppress(FileNotFoundError, ValueError):
            if (earlier := json.loads(path.read_text())).get("rehearsal") == rehearsal:
                self.contents |= earlier
        path.parent.mkdir(parents=True, exist_ok=True)

    def run(self, step: Step, deadline: float) -> dict[str, Any]:
        self.record(step.name, {"status": "cut off", "output": ""})  # unless it ends
        return self.record(step.name, run(step, deadline))

    def record(self, name: str, outcome: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            outcome |= {"at": datetime.now().isoformat(timespec="seconds")}
            self.latest[name] = self.contents["steps"][name] = outcome
            unfinished = self._path.with_name(f"{self._path.name}.partial")
            unfinished.write_text(json.dumps(self.contents, indent=1))
            unfinished.replace(self._path)
        return outcome


def prepare(options: argparse.Namespace, results: Results, deadline: float) -> bool:
    """Install and build. Return whether the package can be imported, as it can with no build."""
    for step in preparation(options.wheels, not options.no_build):
        outcome = results.run(step, deadline)
    if outcome["status"] != "passed":
        return False
    described = next(line for line in outcome["output"].splitlines() if line.startswith('{"gpu"'))
    machine = results.contents["machine"] = json.loads(described)
    if reason := obstacle(machine, options.rehearse):
        sys.exit(f"gpu-check: {reason}")
    if not options.rehearse and not machine["backends"]["native"].get("cuda"):
        remedy = "The extension was built without CUDA; put nvcc on the PATH."
        outcome |= {"status": "failed", "output": f"{described}\n{remedy}"}
    results.record("machine", outcome)
    return True


def check(options: argparse.Namespace, results: Results) -> None:
    start, seconds = time.monotonic(), REHEARSAL_SECONDS if options.rehearse else RUN_SECONDS
    if not prepare(options, results, start + seconds):
        return
    for name, steps in runs(options.rehearse).items():
        if options.only and name not in options.only:
            steps = [step for step in steps if step.name in options.only]
        if name == "tests" and not options.rehearse:
            with ThreadPoolExecutor(len(steps) or 1) as pool:
                list(pool.map(results.run, steps, [start + seconds] * len(steps)))
        else:
            for done, step in enumerate(steps):  # one that hangs leaves the others their share
                now = time.monotonic()
                results.run(step, now + (start + seconds - now) / (len(steps) - done))
        if steps:
            start = time.monotonic()


def main() -> int:
    steps = [step.name for steps in runs(False).values() for step in steps]
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description=__doc__)
    parser.add_argument("--wheels", type=Path, default=ROOT / "build" / "wheels")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "gpu-check.json")
    parser.add_argument(
        "--only", nargs="+", choices=[*runs(False), *steps], help="just these runs or steps"
    )
    parser.add_argument("--no-build", action="store_true", help="use the extension as it is")
    parser.add_argument("--rehearse", action="store_true", help="dry run on mock devices")
    options = parser.parse_args()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, abort)
    results = Results(options.results, options.rehearse)
    check(options, results)

    failed = [name for name, step in results.latest.items() if step["status"] != "passed"]
    for name, step in results.latest.items():
        if name in failed or "measurements" in step:
            print(f"\n== {name} ==\n{step['output'][-(2000 if name in failed else 9000) :]}")
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'Passed'}. See {options.results}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
