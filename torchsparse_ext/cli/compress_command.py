"""The `compress` command: load a pretrained model, compress it, save it and measure it."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from torch import nn
from typer import Argument, Option

from ..compressor import compress as apply_rules
from ..formats import DTYPES, dtype_name
from ..pruning import Pruning
from ..reporting import report
from ..reporting.records import uncompressed_nbytes
from ..rules import LayerRule, Rule
from ..rules.recipe import read_recipe
from ..utils.errors import located, warn
from ..utils.text import read_text
from .calibration_text import Batch, Passages, cut_passages
from .flag_rules import Flags
from .measurements import comparison_table, measure
from .output_folder import staged
from .terminal import AsJson, show, working


def _integer(text: str, low: int, high: int | None = None) -> Any:
    return Option(min=low, max=high, metavar="N", help=text)


def compress(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model's name on the Hugging Face Hub, or a folder.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    calibration: Annotated[
        Path | None,
        Option(metavar="TEXT", help="A text file of typical input. It improves accuracy."),
    ] = None,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Rules to apply, instead of the next five flags.")
    ] = None,
    bits: Annotated[
        int | None,
        _integer("The blocks' bit width; 0 keeps floats. [default: 4; 8 for speech]", 0, 8),
    ] = None,
    group_size: Annotated[
        int | None, _integer("How many weights share a quantization scale. [default: 32]", 1)
    ] = None,
    sparsity: Annotated[
        str | None,
        Option(metavar="AMOUNT", help="Prune the blocks' weights, as in 0.5, 50% or 2:4."),
    ] = None,
    embedding_bits: Annotated[
        int | None, _integer("Bit width of the token embedding and output head. [default: 8]", 0, 8)
    ] = None,
    activation_bits: Annotated[
        int | None,
        _integer(
            "Bit width of the blocks' activations; 0 keeps floats. "
            "[default: 8 for speech or a causal language model, else 0]",
            0,
            8,
        ),
    ] = None,
    samples: Annotated[int, _integer("Maximum number of calibration passages.", 1)] = 32,
    length: Annotated[int, _integer("Maximum number of tokens in a passage.", 2)] = 256,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        Option(
            case_sensitive=False, help="The dtype that the model computes in. [default: its own]"
        ),
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help="The torch device to work on.")] = "cpu",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that is already in DIR.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compress a Transformers model without training."""
    flags = Flags(bits, group_size, sparsity, embedding_bits, activation_bits)
    from .hf_model import Pretrained, in_float32, quiet_transformers, weights_nbytes  # slow import

    # Whatever can be checked without the model is checked before it is loaded.
    rules, text, place = _read_rules(recipe, flags), _read_text(calibration), _checked(device)
    with staged(out, model, overwrite) as staging, quiet_transformers():
        loaded, passages = (
            Pretrained(model, DTYPES[dtype] if dtype else "auto", place),
            Passages([], []),
        )
        if text:
            with located(str(calibration)):
                passages = cut_passages(text, loaded.tokenizer, loaded.model, samples, length)
        rules = rules or flags.rules(loaded.model, calibrated=bool(text))
        with in_float32(loaded.model) if text and not dtype else nullcontext():
            _pack_(loaded.model, rules, passages.calibration, recipe)
        own_dtype = loaded.model.dtype
        loaded.save(staging, out)
        after = measure(loaded.model, passages.held_out, "packed")
        after["file_nbytes"] = weights_nbytes(str(staging))
        del loaded  # so that only one model is in memory at a time
        # The original is reloaded and measured last, so that a wrong rule fails early.
        original = Pretrained(model, own_dtype, place).model
        before = measure(original, passages.held_out, "dense")
        before["file_nbytes"] = weights_nbytes(model)

    if (after["file_nbytes"] or 0) > (before["file_nbytes"] or math.inf):
        warn(f"{out} is larger than its source; give --bits, and leave --dtype out.")
    dtype_used, threads = dtype_name(own_dtype), torch.get_num_threads()
    where = f"{threads} CPU thread{'s' * (threads > 1)}" if place.type == "cpu" else place
    notes = [
        f"Both ran in {dtype_used} on {where}. To load the result:",
        "  import transformers, torchsparse_ext.integrations.transformers",
        f"  model = transformers.{type(original).__name__}.from_pretrained({str(out)!r})",
    ]
    data = {"model": model, "out": str(out), "dtype": dtype_used, "before": before, "after": after}
    show(data, comparison_table(before, after, notes), as_json)


def _read_rules(recipe: Path | None, flags: Flags) -> list[Rule] | None:
    if recipe is None:
        return None
    if given := flags.given:
        raise ValueError(f"{given[0]} and --recipe cannot be used together; give one of them.")
    rules = read_recipe(recipe)
    for rule in (rule for rule in rules if isinstance(rule, LayerRule)):
        if rule.timeline(None).end or getattr(rule, "blend", 0):
            raise ValueError(
                f"{recipe}: {rule} takes training steps to reach its target, and this "
                "command does not train; remove its schedule, or use the recipe in Python."
            )
    return rules


def _read_text(calibration: Path | None) -> str:
    if calibration is None:
        return ""
    with located(str(calibration)):
        if not (text := read_text(calibration)).strip():
            raise ValueError("it is empty; give a few pages of text like the model's input")
    return text


def _checked(device: str) -> torch.device:
    try:
        (probe := torch.zeros(1, device=device.lower())).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device: torch cannot compute on {device!r} here.") from None
    return probe.device


def _pack_(model: nn.Module, rules: list[Rule], batches: list[Batch], recipe: Path | None) -> None:
    """Compress and pack the model. Raise if the rules need training, or text that was not given."""
    with working("Applying the rules"):
        compressor = apply_rules(model, rules)
    with located(str(recipe)):
        if compressor.needs_calibration and not batches:
            raise ValueError("its rules need calibration data; add --calibration TEXT")
        for module in model.modules():
            if isinstance(module, Pruning) and not module.criterion.has_learned(module):
                raise ValueError(
                    f"the criterion '{module.criterion.name}' learns in training, and this command "
                    "does not train; use refit, sparsegpt, wanda or magnitude"
                )
    _warn_of_skipped(model)
    if compressor.needs_calibration:
        compressor.calibrate(batches)
    with working("Packing"):
        compressor.pack()


def _warn_of_skipped(model: nn.Module) -> None:
    """Warn if 1% or more of the bytes cannot be compressed, and say how much stays dense in all."""
    found = report(model)
    skipped = [layer for layer in found.layers if (layer.note or "").startswith("skipped")]
    if sum(layer.nbytes for layer in skipped) >= 0.01 * found.dense_nbytes:
        largest = max(skipped, key=lambda layer: layer.nbytes)
        warn(
            f"{uncompressed_nbytes(found) / found.dense_nbytes:.0%} of the model's bytes stay "
            f"dense; the largest that no rule can take, {largest.name}, is {largest.note}."
        )
