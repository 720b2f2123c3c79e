"""What has become of each layer of a model: as data, as a table, and timed."""

from .layers import report
from .records import LayerReport, Report

__all__ = ["LayerReport", "Report", "report"]
