"""The GPU benchmarks, the tuner and the check's runner, as far as they go without a GPU."""

import json
import subprocess
import sys
import time
from dataclasses import replace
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
    command += ["--json", tmp_path / "results.json"]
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


def test_the_checks_leave_the_benchmarks_their_time(monkeypatch, tmp_path):
    machine, deadlines = {"gpu": "a card", "backends": {"native": {"cuda": True}}}, {}

    def run(step, deadline):
        deadlines[step.name] = deadline
        return {"status": "passed", "output": json.dumps(machine)}

    monkeypatch.setattr(gpu_check, "run", run)
    monkeypatch.setattr(gpu_check, "missing_requirements", list)
    monkeypatch.setattr(gpu_check, "SCRATCH", tmp_path)
    options = SimpleNamespace(wheels=tmp_path, results=tmp_path / "out", only=None, rehearse=False)
    gpu_check.check(options, {"steps": {}})
    for step in gpu_check.checks(rehearsal=False):
        spare = deadlines["benchmarks"] - deadlines[step.name]
        assert spare == pytest.approx(gpu_check.BENCHMARK_SECONDS)


def test_missing_wheels_and_a_missing_gpu_name_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_check, "missing_requirements", lambda: ["pydantic"])
    with pytest.raises(SystemExit, match=r"lacks pydantic.*make gpu-wheels"):
        gpu_check.preparation(tmp_path)
    assert "--rehearse" in gpu_check.obstacle({"gpu": None}, rehearsal=False)
