"""Tries every architecture in Transformers, or those named. Fails if any is silently wrong."""

import multiprocessing
import os
import resource
import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would download a backbone

import torch
import transformers

from tests.sweep.tiny import CLASSES
from tests.sweep.trial import SAME, WRONG, Trial, try_architecture

MOST_SECONDS, MOST_BYTES = 40, 8 << 30
TOO_COSTLY = "past the limit of time or memory"
PARTLY_PACKED = f"{SAME}, but under 95% of the large weights packed"


def report(kind, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    try:
        pipe.send(try_architecture(kind))
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        pipe.send((WRONG, f"{error!r} at {os.path.basename(place.filename)}:{place.lineno}"))


def in_own_process(kind):
    context = multiprocessing.get_context("fork")
    results, pipe = context.Pipe(duplex=False)
    (process := context.Process(target=report, args=(kind, pipe))).start()
    process.join()
    is_killed = process.exitcode == -9
    crash = (TOO_COSTLY, "") if is_killed else (WRONG, f"exit status {process.exitcode}")
    outcome, note, packed, _ = Trial(*(results.recv() if results.poll() else crash))
    if outcome == SAME and packed < 0.95:
        outcome, note = PARTLY_PACKED, f"{packed:.0%}"
    if outcome != SAME:
        print(f"{kind}: {outcome}. {' '.join(note.split())[:300]}", flush=True)
    return outcome


def main():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    try_architecture("llama")  # so that the imports are paid for once
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        counts = Counter(pool.map(in_own_process, sys.argv[1:] or sorted(CLASSES)))
    print(f"\nTransformers {transformers.__version__}")
    for outcome, count in counts.most_common():
        print(f"{count:4}  {outcome}")
    return WRONG in counts


sys.exit(main())
