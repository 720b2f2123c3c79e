"""Reports on each layer's sparsity, bit width, size and speed, as data and as a table."""

from .layers import report
from .records import LayerReport, Report
