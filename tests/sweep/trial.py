"""Takes one architecture through compress, pack, save and reload, with every layer at 8 bits."""

import copy
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests.sweep.tiny import NotTiny, output_of, tiny_model

SAME, REFUSED, NOT_TINY, WRONG = "the original's outputs", "refused", "not made tiny", "WRONG"
SENSITIVE = "as far from the original as a plain model with the rounded weights"

ROUNDING, FLOAT_ERROR = 0.05, 1e-3  # relative to the norm of the output


LARGE = 4096  # weights


class Trial(NamedTuple):
    outcome: str  # one of the above
    note: str = ""
    packed: float = 0  # the share of the bytes of large weights
    fused: float = 0  # the share of the blocks


def large_nbytes(model):
    return sum(p.nbytes for p in model.parameters() if p.dim() > 1 and p.numel() >= LARGE)


def gap(found, expected):
    found, expected = found.double(), expected.double()
    same_shape = found.shape == expected.shape
    return float((found - expected).norm() / expected.norm()) if same_shape else torch.inf


def try_architecture(kind):
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore")
        try:
            model, inputs = tiny_model(kind)
        except NotTiny:
            return Trial(NOT_TINY)
        try:
            return compare_stages(model, inputs, Path(folder))
        except ValueError as error:
            is_ours = "torchsparse_ext" in Path(last_frame(error).f_code.co_filename).parts
            return Trial(REFUSED if is_ours else WRONG, str(error))


def last_frame(error):
    trace = error.__traceback__
    while trace.tb_next:
        trace = trace.tb_next
    return trace.tb_frame


def compare_stages(model, inputs, folder):
    fresh = copy.deepcopy(model)
    original = output_of(copy.deepcopy(model), inputs)
    compressor = tsx.compress(model, tsx.Quantize("", 8, group_size=32))
    plain = output_of(copy.deepcopy(compressor).finalize(), inputs)
    found = {"in training": output_of(model, inputs)}
    found["packed"] = packed = output_of(compressor.pack(), inputs)
    share, blocks = (
        1 - large_nbytes(model) / max(large_nbytes(fresh), 1),
        [*tsx.report(model).blocks.values()],
    )
    model.save_pretrained(folder)
    for how, loaded in {
        "from_pretrained": type(model).from_pretrained(folder),
        "load": tsx.load(fresh, folder),
    }.items():
        if not torch.equal(again := output_of(loaded, inputs), packed):
            return Trial(WRONG, f"{how} is {gap(again, packed):.1g} from the model that was saved")
    found["unpacked"] = output_of(tsx.unpack(model), inputs)
    for stage, output in found.items():
        if not gap(output, plain) < FLOAT_ERROR:
            return Trial(WRONG, f"{stage}, it is {gap(output, plain):.1g} from the finalized model")
    outcome = SAME if gap(packed, original) < ROUNDING else SENSITIVE
    return Trial(
        outcome, f"{gap(packed, original):.1g}", share, blocks.count("fused") / max(len(blocks), 1)
    )
