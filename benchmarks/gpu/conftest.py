import pytest
import torch

from .timing import HAS_GPU, Work, copies, repeated

SMALL_WORK = Work(nbytes=2**29, flops=2**37)


@pytest.fixture
def size(benchmark):
    """Provide a function that keeps a size on a GPU, and makes it tiny in a dry run."""
    if not HAS_GPU and not benchmark.disabled:
        pytest.skip("needs a GPU; --benchmark-disable rehearses it on the CPU")
    return lambda number: number if HAS_GPU else max(number // 32, 1)


@pytest.fixture
def record(benchmark):
    """Provide a function that adds a row to a table. It runs `measure`, which returns the cells."""

    def record(table, row, measure):
        benchmark.group = table
        facts = benchmark.pedantic(measure)
        benchmark.extra_info.update(row=row, column=None, peers=None, facts=facts)

    return record


@pytest.fixture
def race(compare):
    """Provide `compare` for GPU functions of the operands from `make`, timed over many calls."""

    @torch.no_grad()
    def race(table, row, ours, peers, make, *, check, work, target="", graph=True, calls=None):
        is_small = work.nbytes < SMALL_WORK.nbytes and work.flops < SMALL_WORK.flops
        calls = (calls or (100 if is_small else 10)) if HAS_GPU else 2
        operands = copies(make, int(work.nbytes))
        compare(
            table,
            row,
            repeated(ours, operands, calls, graph),
            {name: repeated(peer, operands, calls, graph) for name, peer in peers.items()},
            check=check,
            work=Work(calls * work.nbytes, calls * work.flops) if HAS_GPU else None,
            facts={"Calls timed": calls, "Target": target},
            seconds=0.2,
        )

    return race
