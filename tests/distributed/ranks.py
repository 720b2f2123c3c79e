"""Runs checks in real processes, over gloo on loopback.

A process takes seconds to start, so the ranks are forked from one server that has done the imports,
and each world size runs all checks in one group. A check is a function of a `World` that asserts.
"""

import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

PRELOADED = [
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "tests.distributed.runs",
]


@dataclass
class World:
    rank: int
    size: int
    folder: Path
    group: object = None  # if it is not all processes

    @cached_property
    def mesh(self):
        return dist.DeviceMesh.from_group(self.group or dist.group.WORLD, "cpu")

    def share(self, batch):
        return batch.chunk(self.size)[self.rank]

    def assert_all_hold(self, tensors):
        """The same `tensors`, bit for bit."""
        everyone = [None] * self.size
        dist.all_gather_object(everyone, tensors)
        torch.testing.assert_close(everyone[0], tensors, rtol=0, atol=0)


def run_checks(size, checks, folder):
    """For each (module, name, arguments) in `checks`, None or why it failed.

    A failure would leave other ranks waiting, so it ends the group, and a new one goes on.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    results = []
    while len(results) < len(checks):
        run = folder / f"run-{size}-{len(results)}"
        run.mkdir()
        left = checks[len(results) :]
        processes = [
            context.Process(target=_one_rank, args=(World(rank, size, folder), left, run))
            for rank in range(size)
        ]
        run_until_one_fails(processes)
        reports = [json.loads(path.read_text()) for path in sorted(run.glob("*.json"))]
        passed = int((run / "passed").read_text()) if (run / "passed").exists() else 0
        results += [None] * passed
        if passed < len(left):
            codes = [process.exitcode for process in processes]
            results.append("\n".join(reports) or f"the ranks ended with {codes}")
    return results


def run_until_one_fails(processes):
    for process in processes:
        process.start()
    try:
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            if any(process.exitcode for process in processes):
                break
            wait(running)
    finally:
        for process in processes:
            process.kill()
            process.join()


def _make_gloo_average(world):
    """In torch 2.8 its reduce-scatter sums whatever it is asked for, and FSDP asks for the mean."""
    plain, mean = dist.reduce_scatter_tensor, torch.empty(1)
    plain(mean, torch.ones(world.size), dist.ReduceOp.AVG)

    def averaging(output, input, op=dist.ReduceOp.SUM, group=None, **options):
        shares = dist.get_world_size(group) if op == dist.ReduceOp.AVG else 1
        return plain(output, input / shares, dist.ReduceOp.SUM, group, **options)

    if mean != 1:
        dist.reduce_scatter_tensor = averaging


def start_process_group(world, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "store"), world.size)
    dist.init_process_group(
        "gloo", store=store, rank=world.rank, world_size=world.size, timeout=timedelta(minutes=10)
    )


def _one_rank(world, checks, run):
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would copy the pages that the ranks share
    start_process_group(world, run)
    if torch.__version__ < "2.13":
        _make_gloo_average(world)
    for count, (module, name, arguments) in enumerate(checks, start=1):
        torch.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "error", category=UserWarning, module="torchsparse_ext|tests"
                )
                warnings.filterwarnings("ignore", "torchsparse_ext is on its slow PyTorch fallback")
                getattr(importlib.import_module(module), name)(world, *arguments)
        except BaseException:
            report = run / f"{world.rank}.tmp"
            report.write_text(json.dumps(f"rank {world.rank}: {traceback.format_exc()}"))
            report.rename(report.with_suffix(".json"))
            os._exit(1)
        dist.barrier()
        if world.rank == 0:
            (run / "passed").write_text(str(count))
    dist.barrier()
    dist.destroy_process_group()
