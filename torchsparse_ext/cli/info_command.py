"""The `info` command: which backends and optional packages are available, and how to get more."""

import platform
from importlib import metadata
from typing import Any

import torch

from .. import __version__
from ..backends import backend_info
from ..backends.dispatch import ENVIRONMENT_VARIABLE
from ..backends.native.extension import ISA_VARIABLE
from ..reporting.table import Table
from ..utils.errors import install_hint
from .terminal import AsJson, show

# Each optional package, and the extra that installs it.
_EXTRAS = {
    "transformers": "transformers",
    "accelerate": "transformers",
    "lightning": "lightning",
    "peft": "peft",
    "modelscope": "modelscope",
    "matplotlib": "plots",
    "triton": "triton",
    "onnxscript": "onnx",
    "gguf": "gguf",
}


def info(as_json: AsJson = False) -> None:
    """Show the available backends and optional packages."""
    data = {
        "version": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        **backend_info(),
        "packages": {name: _version(name) for name in _EXTRAS},
    }
    chosen = f", set by {ENVIRONMENT_VARIABLE}" if data["requested"] else ""
    rows = [
        ["torchsparse-ext", f"{__version__}, on torch {data['torch']} and Python {data['python']}"],
        ["CPU tensors", f"{data['cpu']} backend{chosen}; threads: {data['threads']}"],
        ["GPUs", ", ".join(data["gpus"]) or "none that torch can use"],
    ]
    for name, state in data["backends"].items():
        rows.append([f"{name} backend", "yes" if state["available"] else f"no: {state['reason']}"])
        if "isa" in state:
            rows += _native_rows(state)
    for name, version in data["packages"].items():
        rows.append([name, version or f"no: {install_hint(_EXTRAS[name])}"])
    show(data, Table(["part", "state"], rows), as_json)


def _native_rows(state: dict[str, Any]) -> list[list[str]]:
    isa, supported = state["isa"], state["supported_isas"]
    capped = f"; {ISA_VARIABLE} caps it" * (isa != supported[-1])
    no_openmp = "no, so kernels use one thread: install a build of torch that uses OpenMP"
    no_cuda = "no: put nvcc on the PATH, then reinstall"
    return [
        ["  instruction set", f"{isa}, of {', '.join(supported)}{capped}"],
        ["  OpenMP", "yes" if state["openmp"] else no_openmp],
        ["  CUDA kernels", "built" if state["cuda"] else no_cuda],
    ]


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)
