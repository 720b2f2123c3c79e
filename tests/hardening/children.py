"""Runs a function in a forked process, which may be capped or killed without harm to the suite."""

import multiprocessing
import sys
from pathlib import Path

import pytest
import torch

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, rlimits and /proc")


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) << 10


def exit_code_of(function, **limits):
    """`limits` are named as in `resource`, without RLIMIT_. An error is printed, and gives 1."""
    import resource

    def run():
        torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
        for name, limit in (limits | {"CORE": 0}).items():
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
        function()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    return child.exitcode
