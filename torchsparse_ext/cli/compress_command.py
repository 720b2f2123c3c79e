"""The `compress` command: its flags, and the checks that need no model."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..formats import DTYPES
from ..recommendation.recommending import check_fidelity
from ..rules import LayerRule, Quantize, Rule
from ..rules.recipe import read_recipe
from ..utils.errors import located
from ..utils.text import parse_percentage
from . import options
from .flag_rules import Flags
from .options import integer
from .terminal import AsJson, show


def compress(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model's name on the Hugging Face Hub, or a folder.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    calibration: Annotated[
        Path | None,
        Option(
            "--calibration",
            "--data",
            metavar="PATH",
            help="Typical input, with no labels needed: text, CSV, JSON, or a folder of media.",
        ),
    ] = None,
    columns: options.Columns = None,
    fidelity: Annotated[
        str | None,
        Option(metavar="SHARE", help="Search for the best model that keeps this, such as 0.98."),
    ] = None,
    goal: Annotated[
        Literal["speed", "size"], Option(case_sensitive=False, help="What the search is for.")
    ] = "speed",
    minutes: Annotated[float, Option(min=0, metavar="N", help="Time to spend distilling.")] = 0,
    shape: options.Shape = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the fidelity of each model that was tried.")
    ] = None,
    recipe: Annotated[
        Path | None, Option(metavar="FILE", help="Rules to apply, instead of the next five flags.")
    ] = None,
    bits: Annotated[
        int | None,
        integer(
            "The blocks' bit width; 0 keeps floats. "
            "[default: 4 for a causal language model, else 8]",
            0,
            8,
        ),
    ] = None,
    group_size: Annotated[
        int | None,
        integer("How many weights share a scale. [default: 32; a row for 8-bit blocks]", 1),
    ] = None,
    sparsity: Annotated[
        str | None,
        Option(metavar="AMOUNT", help="Prune the blocks' weights, as in 0.5, 50% or 2:4."),
    ] = None,
    embedding_bits: Annotated[
        int | None, integer("Bit width of the token embedding and output head. [default: 8]", 0, 8)
    ] = None,
    activation_bits: Annotated[
        int | None,
        integer("Bit width of the blocks' activations; 0 keeps floats. [default: 8]", 0, 8),
    ] = None,
    samples: Annotated[
        int | None,
        integer("The most passages, images or recordings to calibrate on. [default: 32]", 1),
    ] = None,
    length: options.Length = 256,
    dtype: options.Dtype = None,
    device: options.Device = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a model that is already in DIR.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compress a Transformers model, and measure what was gained and lost."""
    flags = Flags(bits, group_size, sparsity, embedding_bits, activation_bits)
    if not math.isfinite(minutes):
        raise ValueError(f"--minutes must be a number, found {minutes}.")
    if minutes and calibration is None:
        raise ValueError("--minutes needs examples to distil on; add --calibration PATH.")
    if recipe is not None and goal == "size":
        raise ValueError("--goal and --recipe cannot be used together; give one of them.")
    from .compressing import Request, run  # slow to import

    request = Request(
        model=model,
        out=out,
        overwrite=overwrite,
        data=calibration,
        columns=options.check_columns(columns, calibration, "--calibration"),
        samples=samples,
        length=length,
        flags=flags,
        recipe=recipe,
        rules=_read_rules(recipe, flags, distils=minutes > 0),
        fidelity=_parse_fidelity(fidelity),
        goal=goal,
        minutes=minutes,
        shape=options.parse_shape(shape),
        plot=plot,
        dtype=DTYPES[dtype] if dtype else None,
        device=options.checked_device(device) if device else None,
    )
    show(*run(request), as_json)


def _parse_fidelity(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        fidelity = parse_percentage(text) or float(text)
    except ValueError:
        raise ValueError(f"--fidelity: write it as 0.98 or 98%, found {text!r}.") from None
    with located("--fidelity"):
        check_fidelity("it", fidelity)
    return fidelity


def _read_rules(recipe: Path | None, flags: Flags, distils: bool) -> list[Rule] | None:
    if recipe is None:
        return None
    if given := flags.given:
        raise ValueError(f"{given[0]} and --recipe cannot be used together; give one of them.")
    rules = read_recipe(recipe)
    for rule in (rule for rule in rules if isinstance(rule, LayerRule)):
        is_gradual = getattr(rule, "blend", 0) or (rule.schedule and rule.schedule.end)
        follows_distillation = distils and isinstance(rule, Quantize) and not is_gradual
        if not follows_distillation and (is_gradual or rule.timeline(None).end):
            raise ValueError(
                f"{recipe}: {rule} takes training steps to reach its target, and this command "
                "does not train on a schedule; remove it, or use the recipe in Python."
            )
    return rules
