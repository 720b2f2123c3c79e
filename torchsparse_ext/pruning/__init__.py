"""Which weights go: a criterion scores them, a pattern groups them, and ranking picks the mask."""

from .criteria import (
    CRITERIA,
    PST,
    Calibrated,
    Choice,
    Criterion,
    Magnitude,
    Refit,
    SnipMomentum,
    SparseGPT,
    parse_criterion,
)
from .patterns import Pattern, check_sparsity, parse_pattern
from .ranking import SCOPES, Pruning, choose_masks, count_to_prune, update_masks
from .structured import STRUCTURED, Channels, Heads, Member, Rows, Structure, Structured

__all__ = [
    "CRITERIA",
    "PST",
    "SCOPES",
    "STRUCTURED",
    "Calibrated",
    "Channels",
    "Choice",
    "Criterion",
    "Heads",
    "Magnitude",
    "Member",
    "Pattern",
    "Pruning",
    "Refit",
    "Rows",
    "SnipMomentum",
    "SparseGPT",
    "Structure",
    "Structured",
    "check_sparsity",
    "choose_masks",
    "count_to_prune",
    "parse_criterion",
    "parse_pattern",
    "update_masks",
]
