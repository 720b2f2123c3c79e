"""Builds devices.cpp, and gives its device type a kernel for each op."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
BUILD = Path(__file__).parents[3] / "build" / "mock"
COMPILER = os.environ.get("CXX", "c++")

_ALLOCATIONS = {"empty.memory_format", "empty_strided"}  # devices.cpp has its own
# These choose a device's library by themselves, and would find none.
_RUN_WHOLE = {"copy_", "convolution", "convolution_backward"}

installed = None  # the type of the mock devices in this process, if it has any


def why_unavailable():
    if torch.cuda._is_compiled() or torch.version.hip or sys.platform != "linux":
        return "the mock devices need a CPU build of torch on Linux"
    return None if shutil.which(COMPILER) else "the mock devices need a C++ compiler"


def build():
    """Return the library's path. It is compiled once for each source and release of torch."""
    digest = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()
    library, home = BUILD / f"{digest[:16]}.so", Path(torch.__file__).parent
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")  # another process may build it too
        paths = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
        command = [COMPILER, "-std=c++20", "-O0", "-shared", "-fPIC", SOURCE, *paths]
        subprocess.run([*command, "-ltorch_cpu", "-lc10", "-o", unfinished], check=True)
        unfinished.replace(library)
    return library


def install(device_type, count, has_op=lambda name: True):
    """Add `count` devices, with the CPU's kernel for each op that they have. Return the library."""
    global installed
    if reason := why_unavailable():
        raise RuntimeError(reason)
    library = ctypes.CDLL(str(build()))
    library.forbid_waits.restype = ctypes.c_bool
    library.install(device_type == "mps", count)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for op in torch._C._dispatch_get_all_op_names():
        name = op.removeprefix("aten::")
        if name == op or name in _ALLOCATIONS or has_kernel(op, device_type.upper()):
            continue
        if name in _RUN_WHOLE or (has_kernel(op, "CPU") and has_op(name)):
            library.add_kernel(op.encode(), _is_view(name))
    installed = device_type
    torch.UntypedStorage.clone = _clone_storage
    return library


def _is_view(name):
    base, _, overload = name.partition(".")
    results = torch._C._get_schema(f"aten::{base}", overload).returns
    aliases = len(results) == 1 and results[0].alias_info and not results[0].alias_info.is_write
    return bool(aliases) or base in ("set_", "is_set_to")


def _clone_storage(storage):
    """Stand in for the method by which `deepcopy` copies, which a CPU build refuses."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.clone().untyped_storage()
