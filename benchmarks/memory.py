"""Measures this process's resident memory, as Linux reports it."""

import re
from pathlib import Path

from torchsparse_ext.utils.memory import release_freed_memory


def resident(field="RssAnon"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def start_peak_afresh():
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(call):
    """Return the peak resident memory that `call` adds, including its result."""
    release_freed_memory()
    start_peak_afresh()
    before = resident("VmRSS")
    _answer = call()
    return resident("VmHWM") - before
