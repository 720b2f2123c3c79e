"""Runs the tests that need a GPU's rules, but not its speed, on mock devices."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.machine import needs_triton
from tests.gpu.mock import devices

FILES = {
    "cuda": ["data_parallel", "device_map", "kinds", "no_waiting", "plans"],
    "mps": ["mps"],
}


@pytest.mark.xdist_group("mock")  # so that one worker builds it
@pytest.mark.skipif(bool(devices.why_unavailable()), reason=str(devices.why_unavailable()))
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_triton), "mps"])
def test_on_mock_devices(device):
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", f"tests.gpu.mock.{device}"]
    command += [f"tests/gpu/test_{name}.py" for name in FILES[device]]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
