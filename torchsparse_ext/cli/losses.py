"""Decides when a compressed model has lost too much, and says what to do about it."""

from ..comparison.result import FIGURES
from ..reporting.records import Report, uncompressed_nbytes
from ..utils.errors import warn
from .measurements import Measurements

# Below these, a loss is large. For scale: SmolLM2-135M at 4 bits with no data keeps the top token
# 75% of the time, since many tokens are close calls, and still writes well.
_LEAST = {"agreement": 0.9, "cosine": 0.97, "correlation": 0.97}
_LEAST_FOR_TOKENS, _MOST_KL = 0.65, 0.5


def check_kept(found: Measurements, fidelity: float | None) -> None:
    """Raise if the saved model misses the fidelity that was asked for."""
    kept = found.comparison.fidelity if found.comparison else 0.0
    if fidelity is not None and not kept >= fidelity:
        raise ValueError(
            f"the result keeps a fidelity of only {kept:.4f}, where {fidelity:g} was asked for, so "
            "nothing was written; ask for less, or leave the choice of rules to --fidelity."
        )


def warn_of_few_answers(found: Measurements, fidelity: float | None) -> None:
    """Warn if the answers that were checked are so few that one changed is more than is allowed."""
    comparison = found.comparison
    if fidelity is None or comparison is None or comparison.metric != "agreement":
        return
    if fidelity < 1 and comparison.count < (needed := round(1 / (1 - fidelity))):
        warn(
            f"the fidelity was checked on only {comparison.count} answers, and it takes at least "
            f"{needed} to show {fidelity:g}; give more data."
        )


def warn_of_loss(found: Measurements, has_data: bool, was_asked: float | None = None) -> None:
    """Warn of a large loss, unless the user has named a fidelity that allows it."""
    if (comparison := found.comparison) is None or was_asked:
        return
    least = _LEAST_FOR_TOKENS if found.is_language_model else _LEAST[comparison.metric]
    if comparison.fidelity >= least and (comparison.kl or 0.0) <= _MOST_KL:
        return
    divergence = "" if comparison.kl is None else f", KL divergence {comparison.kl:.2f}"
    suggested = 0.8 if found.is_language_model else 0.98
    warn(
        f"much was lost: the fidelity is {comparison.fidelity:.3f} "
        f"({FIGURES[comparison.metric][0]}{divergence}) on {found.measured_on}. Compress with "
        f"{'' if has_data else '--calibration PATH and '}--fidelity {suggested} to find the best "
        "model that keeps that, or use more --bits or less --sparsity."
    )


def warn_of_skipped(found: Report) -> None:
    """Warn if 1% or more of the bytes cannot be compressed, and say how much stays dense in all."""
    skipped = [layer for layer in found.layers if (layer.note or "").startswith("skipped")]
    if sum(layer.nbytes for layer in skipped) >= 0.01 * found.dense_nbytes:
        largest = max(skipped, key=lambda layer: layer.nbytes)
        warn(
            f"{uncompressed_nbytes(found) / found.dense_nbytes:.0%} of the model's bytes stay "
            f"dense; the largest that no rule can take, {largest.name}, is {largest.note}."
        )
