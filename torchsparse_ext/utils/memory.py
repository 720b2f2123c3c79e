"""Returns freed memory to the operating system."""

import ctypes
import sys


def release_freed_memory() -> None:
    """Make glibc release freed allocations under 32 MB, which are most of a dense model's."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
