"""Times calls in turns, so that a busy machine affects them all alike."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 1.5, 1, 15


def seconds_in_turns(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Return the typical time of each call, after one round to warm up.

    That is the lower quartile, since other programs can only add to a time.
    """
    for call in calls:
        _seconds(call)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _MIN_ROUNDS or (
        len(rounds) < _MAX_ROUNDS and time.perf_counter() < deadline
    ):
        rounds.append([_seconds(call) for call in calls])
    return [sorted(times)[len(times) // 4] for times in zip(*rounds, strict=True)]


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start
