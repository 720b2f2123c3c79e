"""Pruning: a criterion scores the weights, a pattern groups them, and ranking picks the mask."""

from .criteria import (
    CRITERIA,
    PST,
    Calibrated,
    Criterion,
    Magnitude,
    PruningRequest,
    Refit,
    SnipMomentum,
    SparseGPT,
)
from .patterns import (
    STRUCTURED,
    Channels,
    Heads,
    Pattern,
    Rows,
    StructuredPattern,
    check_sparsity,
    parse_pattern,
)
from .ranking import SCOPES, Pruning, choose_masks, count_to_prune, update_masks
from .structured_masks import Member, StructuredPruning
