"""Plots of a recipe's schedules, of a model's layers and of a mask.

Each function returns a matplotlib figure, which displays in a notebook and has `savefig`. None
uses pyplot, so they need no display and change no global state.
"""

import io
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .compressor import Rules
from .nn import SparseLayer
from .nn.kind import kind_of
from .reporting import LayerReport, Report, report
from .reporting.table import group_across_blocks
from .rules import LayerRule, Prune, Rule
from .rules.bits import BitsRule
from .rules.recipe import read_recipe
from .utils.errors import check_count, install_hint, located
from .utils.text import printable

try:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
except ImportError as error:
    raise ImportError(f"Plots need matplotlib; {install_hint('plots')}.") from error

__all__ = ["layers", "mask", "schedules"]

_INK, _PALE = "#1f5c99", "#d0d4d9"
_DASHES = ("-", "--", ":", "-.")  # so that rules with the same schedule do not hide each other
_MAX_STEPS, _MAX_BARS, _MAX_CELLS, _CORNER = 2000, 40, 256, 48
_FLOAT = 10  # the position of "float" on the bit width axis


class _Figure(Figure):
    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def schedules(rules: Rules, total_steps: int) -> Figure:
    """Plot the sparsity or bit width that each rule sets at each step. No model is needed."""
    check_count("total_steps", total_steps)
    found = read_recipe([rules] if isinstance(rules, Rule) else rules)
    subplots = [
        (label, own)
        for label, kind in (("sparsity", Prune), ("bits", BitsRule))
        if (own := [rule for rule in found if isinstance(rule, kind)])
    ]
    if not subplots:
        raise ValueError("None of these rules prunes or quantizes, so none has a schedule.")
    figure = _Figure(8, 0.6 + sum(2.2 + 0.2 * len(own) for _, own in subplots))
    column = figure.subplots(len(subplots), sharex=True, squeeze=False)[:, 0]
    for axes, (label, own) in zip(column, subplots, strict=True):
        for index, rule in enumerate(own):
            with located(str(rule)):
                points = _schedule_points(rule, total_steps)
            axes.step(*points, _DASHES[index % 4], where="post", label=_label(str(rule), 90))
        if label == "sparsity":
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.set_ylim(0.5, _FLOAT + 0.5)
            axes.set_yticks([*range(1, 9), _FLOAT], [*map(str, range(1, 9)), "float"])
        axes.set_ylabel(label)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderaxespad=0)
        _tidy(axes, grid="both")
    column[-1].set_xlabel("optimizer step")
    column[-1].xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    return figure


def _schedule_points(rule: LayerRule, total_steps: int) -> tuple[list[int], list[float]]:
    """Return the steps to plot, and the sparsity or bit width of `rule` at each."""
    timeline = rule.timeline(total_steps)
    evenly = range(0, total_steps, max(1, total_steps // _MAX_STEPS))
    steps = sorted({min(step, total_steps) for step in (timeline.start, timeline.end, *evenly)})
    steps.append(total_steps)
    values = [rule.value(timeline, step) for step in steps]
    if isinstance(rule, BitsRule):
        return steps, [getattr(value, "bits", value) or _FLOAT for value in values]
    return steps, [value or 0 for value in values]


def layers(model: nn.Module | Report) -> Figure:
    """Plot the sparsity and memory of each layer of a model, or of its report.

    Above 40 layers, those that repeat in every block share one bar, with a dot for each layer.
    """
    found = model if isinstance(model, Report) else report(model)
    by_name = {layer.name: layer for layer in found.layers}
    if not by_name:
        raise ValueError("The model has no layers with a weight matrix to plot.")
    one_each = {name or "(model)": [name] for name in by_name}
    names = group_across_blocks(by_name) if len(by_name) > _MAX_BARS else one_each
    groups = [[by_name[name] for name in group] for group in names.values()]

    figure = _Figure(10, 1.3 + 0.25 * len(groups))
    left, right = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.06})
    _draw_sparsity(left, groups)
    _draw_bytes(right, groups)
    left.set_yticks(range(len(groups)), [_label(name, 56) for name in names], fontsize="small")
    left.set_ylim(len(groups) - 0.4, -0.6)
    for axes in (left, right):
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)
        axes.tick_params(axis="y", length=0)
        _tidy(axes, grid="x")
    return figure


def _draw_sparsity(axes: Any, groups: Sequence[Sequence[LayerReport]]) -> None:
    for field, label, colour in (("zeros", "other zeros", _PALE), ("sparsity", "pruned", _INK)):
        means = [
            sum(getattr(layer, field) * layer.weights for layer in group)
            / max(1, sum(layer.weights for layer in group))
            for group in groups
        ]
        axes.barh(range(len(groups)), means, color=colour, label=label)
    for row, group in enumerate(groups):
        if len(group) > 1:
            shares = [layer.sparsity for layer in group]
            axes.plot(shares, [row] * len(group), ".", color="#e8871e", markersize=4)
    axes.set(xlim=(0, 1), xlabel="sparsity")
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _draw_bytes(axes: Any, groups: Sequence[Sequence[LayerReport]]) -> None:
    """Draw current over dense memory. The current bar is thinner, as in training it is longer."""
    bars = (("dense_nbytes", "dense", _PALE, 0.8), ("nbytes", "now", _INK, 0.5))
    for field, label, colour, height in bars:
        sums = [sum(getattr(layer, field) for layer in group) for group in groups]
        axes.barh(range(len(groups)), sums, height, color=colour, label=label)
    axes.set_xlabel("memory")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(EngFormatter("B"))


@torch.no_grad()
def mask(layer: nn.Module | Tensor) -> Figure:
    """Plot a training layer's mask, or the non-zeros of any other layer or tensor.

    A large matrix is shown as the kept fraction of each tile, next to its top left corner in full.
    """
    kept = _kept(layer).cpu()
    (rows, cols), is_large = kept.shape, max(kept.shape) > 2 * _CORNER
    figure = _Figure(10 if is_large else 6, 4.6)
    zeros = 1 - int(kept.count_nonzero()) / kept.numel()
    figure.suptitle(f"{rows:,} x {cols:,}, {zeros:.1%} zeros")
    subplots = figure.subplots(1, 1 + is_large, squeeze=False)[0]
    look = {"cmap": "Blues", "vmin": 0, "vmax": 1, "interpolation": "nearest"}
    if is_large:
        cells = min(rows, _MAX_CELLS), min(cols, _MAX_CELLS)
        shares = F.adaptive_avg_pool2d(kept.float()[None], cells)[0]
        image = subplots[0].imshow(shares.numpy(), extent=(0, cols, rows, 0), aspect="auto", **look)
        figure.colorbar(image, ax=subplots[0], label="kept", format=PercentFormatter(1))
        kept = kept[:_CORNER, :_CORNER]
    subplots[-1].imshow(kept.numpy(), extent=(0, kept.shape[1], kept.shape[0], 0), **look)
    subplots[-1].set_title(f"{'top left corner; ' * is_large}dark is kept", fontsize="medium")
    for axes in subplots:
        axes.set(xlabel="inputs", ylabel="outputs")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 8, 10]))
    return figure


def _kept(layer: nn.Module | Tensor) -> Tensor:
    """Return a bool [outputs, inputs] matrix that is true where a weight is kept."""
    if isinstance(layer, Tensor):
        kept = torch.atleast_2d(layer).flatten(1) != 0
    elif isinstance(layer, nn.Module) and (kind := kind_of(layer)) is not None:
        values: Any = layer.mask if isinstance(layer, SparseLayer) else layer.weight
        kept = kind.to_matrix(values != 0)
    else:
        raise TypeError(
            f"plots.mask takes one layer or a tensor, found {type(layer).__name__}; "
            "pick one with model.get_submodule(name)."
        )
    if kept.numel() == 0 or kept.is_meta:
        raise ValueError("plots.mask: the weight is empty or on the meta device; load it first.")
    return kept


def _label(text: str, most: int) -> str:
    """Shorten a label and escape dollar signs, which matplotlib would read as a formula."""
    text = printable(text if len(text) <= most else f"{text[: most // 3]}...{text[-most // 2 :]}")
    return text.replace("$", r"\$")


def _tidy(axes: Any, grid: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis=grid, color="#eceef0")
    axes.set_axisbelow(True)
