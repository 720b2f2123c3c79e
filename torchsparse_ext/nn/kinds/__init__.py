"""The layer kinds. A new one is one class in one file, imported here; `Kind` says what it needs."""

from ..kind import KINDS, Kind
from . import attention, conv, embedding, experts, grouped_linear, linear
