"""Times a folder from `torchsparse-ext compress` against the int8 engines' form of its original.

    python -m benchmarks.command_speed minilm packed/

It needs the engines that `make bench-engines` installs. As there, every contender returns all last
hidden states, and leaves out any head.
"""

import argparse
import statistics
from functools import partial

import torch
import transformers

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers

from .bench_engines import ENGINES, OUR_TOLERANCE, SETTINGS, checked_peers, hidden_states
from .encoders import ENCODERS
from .harness import plural, within
from .turns import time_in_turns

OURS = "Ours"


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder).base_model
    if hasattr(model, "pooler"):
        model.pooler = None
    return model


def measure(model, setting, seconds):
    """Return the median seconds of each contender."""
    torch.set_num_threads(setting.threads)
    ours = partial(hidden_states, model, inputs := setting.encoder.inputs(setting.shape))
    with tsx.use_backend("reference"):
        expected = ours()
    within(OUR_TOLERANCE)(OURS, ours(), expected)
    samples = time_in_turns(checked_peers(setting, inputs) | {OURS: ours}, seconds)
    return {name: statistics.median(times) for name, times in samples.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("original", choices=ENCODERS)
    parser.add_argument("folder")
    parser.add_argument("--shape", default="4x48", help="one that `make bench-engines` times")
    parser.add_argument("--seconds", type=float, default=20, help="for each thread count")
    options = parser.parse_args()
    start, end = f"{options.original}-", f"-{options.shape}"
    settings = [s for key, s in SETTINGS.items() if key.startswith(start) and key.endswith(end)]
    if not settings:
        shapes = ("x".join(map(str, shape)) for shape in ENCODERS[options.original].shapes)
        parser.error(f"--shape must be one of {', '.join(shapes)}")
    model = load(options.folder)
    for setting in settings:
        times = measure(model, setting, options.seconds)
        print(f"{setting.encoder.describe(setting.shape)}, {plural(setting.threads, 'thread')}")
        for name, seconds in times.items():
            print(f"  {name}: {1e3 * seconds:.3g} ms, and ours is {seconds / times[OURS]:.2f}x")
        print(f"  Over the fastest engine: {min(map(times.get, ENGINES)) / times[OURS]:.2f}x")


if __name__ == "__main__":
    main()
