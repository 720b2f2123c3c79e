"""Which weights go: a criterion scores them, a pattern groups them, and ranking picks the mask."""

from .criteria import Criterion, parse_criterion
from .patterns import Pattern, check_sparsity, parse_pattern
from .ranking import SCOPES, Pruning, count_to_prune, update_masks

__all__ = [
    "SCOPES",
    "Criterion",
    "Pattern",
    "Pruning",
    "check_sparsity",
    "count_to_prune",
    "parse_criterion",
    "parse_pattern",
    "update_masks",
]
