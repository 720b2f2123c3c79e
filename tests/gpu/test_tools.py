"""The GPU benchmarks, the tuner and the check's runner, as far as they go without a GPU."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.gpu.machine import HAS_GPU, needs_triton
from torchsparse_ext.backends.triton import configs
from torchsparse_ext.backends.triton.configs import Config

pytest.importorskip("triton")
from tools import gpu_check, gpu_tune

ROW = Config("masked_matmul", 2, 16, 16, 64, 64, 4, 3, automatic=False)


@needs_triton
@pytest.mark.skipif(HAS_GPU, reason="with a GPU they run at full size")
def test_the_benchmarks_agree_with_their_peers_and_time_nothing(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "benchmarks/gpu", "--benchmark-disable"]
    command += ["--json", tmp_path / "results.json", "-k", "not models and not host_time"]
    result = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout and "###" not in result.stdout


def tuner(ours, cublas, shape=(16, 128)):
    """With a clock that goes by the configuration and the share of the mask that is set."""

    def seconds(function, operands):
        row = getattr(function, "keywords", {}).get("config")
        return cublas if row is None else ours(row, float(operands[0][2].float().mean()))

    return gpu_tune.Tuner(shapes=[shape], many_tokens=16, seconds=seconds)


@needs_triton
@pytest.mark.parametrize(
    ("kernel", "cublas", "automatic"),
    [("masked_matmul", 0.9, False), ("masked_outer", 1.1, True), ("packed_linear", 1.1, True)],
)
def test_tuning_moves_to_the_fastest_neighbour_and_races_cublas(kernel, cublas, automatic):
    row = replace(ROW, kernel=kernel, automatic=not automatic)
    tuned = tuner(lambda row, _: 1 + abs(row.stages - 4) + (row.block_k != 128), cublas).tune(row)
    assert tuned == replace(row, stages=4, block_k=128, automatic=automatic)


@needs_triton
def test_tuning_finds_where_skipping_breaks_even():
    row = replace(ROW, max_live=0.25)
    square = tuner(lambda row, live: 9 if row.max_live is None else 1 + 4 * live, 3.4, (128, 128))
    assert square.tune(row) == replace(row, max_live=0.6)


@needs_triton
def test_tuning_refuses_a_fast_wrong_answer(monkeypatch):
    def wrong_with_8_warps(*operands, config):
        return gpu_tune.masked_matmul(*operands, config) * (1.01 if config.warps == 8 else 1)

    monkeypatch.setitem(gpu_tune.KERNELS, "masked_matmul", wrong_with_8_warps)
    assert tuner(lambda row, _: 1 / row.warps, 0).tune(ROW) == ROW


def test_the_table_is_as_the_tuner_writes_it(tmp_path):
    shipped = configs.PATH.read_text()
    gpu_tune.write_table(configs.table(), json.loads(shipped)["tuned_on"], tmp_path / "table.json")
    assert (tmp_path / "table.json").read_text() == shipped


@pytest.mark.parametrize(
    ("command", "limit", "status", "output"),
    [
        (["echo", "fine"], 60, "passed", "fine"),
        (["sh", "-c", "echo broken >&2; exit 1"], 60, "failed", "broken"),
        (["sleep", "600"], 0.1, "out of time", ""),
        (["./absent"], 60, "failed", "./absent was not found; put it on the PATH."),
    ],
)
def test_a_step_ends_and_says_how(command, limit, status, output):
    outcome = gpu_check.run(gpu_check.Step("step", command), time.monotonic() + limit)
    assert (outcome["status"], outcome["output"].strip()) == (status, output)


def test_a_step_inherits_no_choice_of_backend(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TORCHSPARSE_EXT_BACKEND", "reference")
    step = gpu_check.Step("step", ["sh", "-c", "echo $TRITON_INTERPRET $TORCHSPARSE_EXT_BACKEND"])
    assert gpu_check.run(step, time.monotonic() + 60)["output"] == "\n"


class Machine:
    """Runs the check with steps that end at once: as `failing` says, or by using up their time."""

    def __init__(self, monkeypatch, folder):
        self.path, self.now, self.deadlines = folder / "results.json", 0, {}
        self.failing, self.has_cuda = {}, True
        monkeypatch.setattr(gpu_check, "run", self.run)
        monkeypatch.setattr(gpu_check, "missing_requirements", list)
        monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: self.now))

    def run(self, step, deadline):
        self.deadlines[step.name], status = deadline, self.failing.get(step.name, "passed")
        if status == "killed":
            raise KeyboardInterrupt
        self.now = {"out of time": deadline}.get(status, self.now + 100 * (step.name == "build"))
        described = {"gpu": "a card", "backends": {"native": {"cuda": self.has_cuda}}}
        return {"status": status, "output": json.dumps(described) + "\nand a warning"}

    def check(self, *only):
        options = SimpleNamespace(wheels=None, only=only, rehearse=False, no_build=False)
        with suppress(KeyboardInterrupt):
            gpu_check.check(options, gpu_check.Results(self.path, rehearsal=False))
        steps = json.loads(self.path.read_text())["steps"]
        return {name: step["status"] for name, step in steps.items()}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize("run", gpu_check.runs(rehearsal=False))
def test_each_run_fits_in_ten_minutes_though_its_steps_hang(machine, run):
    names = [step.name for step in gpu_check.runs(rehearsal=False)[run]]
    machine.failing = dict.fromkeys(names, "out of time")
    assert machine.check(run) == {"build": "passed", "machine": "passed"} | machine.failing
    deadlines = [machine.deadlines[name] for name in names]
    assert max(deadlines) == pytest.approx(gpu_check.RUN_SECONDS) and max(deadlines) <= 590
    assert run == "tests" or min(b - a for a, b in pairwise([100, *deadlines])) > 90


def test_a_failure_is_recorded_and_the_rest_go_on(machine):
    machine.failing, machine.has_cuda = (
        dict.fromkeys(["build", "ops", "host-time"], "failed"),
        False,
    )
    statuses = machine.check()
    assert len(statuses) == 2 + sum(map(len, gpu_check.runs(rehearsal=False).values()))
    failed = {name for name, status in statuses.items() if status != "passed"}
    assert failed == {"build", "machine", "ops", "host-time"}


def test_results_outlast_a_kill_and_later_runs(machine):
    machine.failing = {"calibrate-gptq": "killed"}
    machine.check("calibrate")
    statuses = machine.check("generate-eager")
    assert list(statuses.items())[2:] == [
        ("calibrate-wanda", "passed"),
        ("calibrate-gptq", "cut off"),
        ("generate-eager", "passed"),
    ]
    assert not gpu_check.Results(machine.path, rehearsal=True).contents["steps"]


def test_a_step_that_fails_keeps_what_it_measured(tmp_path):
    path = tmp_path / "measured.json"
    step = gpu_check.Step("step", ["sh", "-c", f"echo [7] > {path}; exit 1"], measurements=path)
    assert gpu_check.run(step, time.monotonic() + 60)["measurements"] == [7]
    assert "measurements" not in gpu_check.run(
        replace(step, command=["true"]), time.monotonic() + 60
    )


def test_missing_wheels_and_a_missing_gpu_name_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "missing_requirements", lambda: ["pydantic"])
    with pytest.raises(SystemExit, match=r"lacks pydantic.*make gpu-wheels"):
        gpu_check.preparation(tmp_path)
    assert "--rehearse" in gpu_check.obstacle({"gpu": None}, rehearsal=False)
