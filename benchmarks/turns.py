"""Times many contenders in the same rounds, when each has a thread pool of its own.

A pool's threads spin after a call, which takes cores from the next contender. So each turn starts
once the whole process is idle. An untimed call then wakes the contender's own pool and brings its
weights into the caches, as on a server that runs nothing else.
"""

import statistics
import time

from .harness import FEWEST_ROUNDS, seconds_of

TURN_SECONDS = 0.05  # a turn repeats a shorter call, and keeps the median
LONG_CALL_SECONDS = 0.25  # waking threads and filling caches are too small a part of it to matter


def wait_until_idle(window_seconds=0.01, most_windows=300):
    for _ in range(most_windows):
        start = time.process_time()
        time.sleep(window_seconds)
        if time.process_time() - start < window_seconds / 10:
            return
    raise RuntimeError("a thread pool never stops spinning; unset OMP_WAIT_POLICY if it is set")


def take_turn(call):
    wait_until_idle()
    if (first := seconds_of(call)) > LONG_CALL_SECONDS:
        return first
    samples = [seconds_of(call)]
    while sum(samples) < TURN_SECONDS:
        samples.append(seconds_of(call))
    return statistics.median(samples)


def time_in_turns(contenders, seconds):
    """Return each contender's seconds a call, by round. Rounds fill about `seconds`.

    Call every contender once beforehand, since a first call may compile or allocate.
    """
    samples = {name: [] for name in contenders}
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
        for name, call in contenders.items():
            samples[name].append(take_turn(call))
        rounds += 1
    return samples
