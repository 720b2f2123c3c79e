"""Runs the op tests on a build of the CPU kernels that this processor cannot run itself.

    python -m pytest -p tests.emulation.plugin --emulate neon tests/ops -k native

The build is compiled into `server.cpp`, and every kernel call goes there by a pipe. Arm builds run
under qemu-user. QEMU has no AVX-512 or VNNI, so those are compiled against SIMDe's portable
intrinsics, which checks the kernels' logic at that width but not the compiler's code for it.
"""

import ctypes
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from torchsparse_ext.backends.native import extension

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
FLAGS = ["-std=c++17", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp-simd", "-w"]
ARM = ["aarch64-linux-gnu-g++", "-O3", "-static"]
SIMDE = ["g++", "-O1", "-Wno-psabi", f"-I{HERE / 'simde_intrinsics'}"]


class Target(NamedTuple):
    isa: str
    compiler: list
    launcher: tuple = ()
    dot_flags: tuple | None = None  # where it has a dot product of bytes


TARGETS = {
    "neon": Target("neon", ARM, ("qemu-aarch64", "-cpu", "cortex-a53")),
    "neondot": Target("neon", ARM, ("qemu-aarch64",), ("-march=armv8.2-a+dotprod",)),
    "avx512": Target("avx512", SIMDE),
    "avx512vnni": Target("avx512", SIMDE, dot_flags=()),
    "avxvnni": Target("avx2", SIMDE, dot_flags=()),
}


def build_server(name):
    target, sources = TARGETS[name], sorted((ROOT / "csrc" / "cpu").glob("*.cpp"))
    folder = ROOT / "build" / "emulation" / target.isa
    folder.mkdir(parents=True, exist_ok=True)
    command = [*target.compiler, *FLAGS, f"-DTSX_ISA={target.isa}", f"-DTSX_{target.isa.upper()}"]
    jobs = {folder / f"{source.stem}.o": [source] for source in sources}
    if target.dot_flags is not None:
        source = ROOT / "csrc" / "cpu" / "integer_linear.cpp"
        jobs[folder / "dot.o"] = [source, "-DTSX_DOT", *target.dot_flags]
    headers = [*ROOT.glob("csrc/**/*.h"), *HERE.glob("**/*.h")]

    def compile_if_stale(output):
        newest = max(path.stat().st_mtime for path in (jobs[output][0], *headers))
        if not output.exists() or output.stat().st_mtime < newest:
            subprocess.run([*command, "-c", *jobs[output], "-o", output], check=True)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(compile_if_stale, jobs))
    dot = [] if target.dot_flags is None else ["-DTSX_DOT"]
    subprocess.run([*command, *dot, HERE / "server.cpp", *jobs, "-o", folder / name], check=True)
    return [*target.launcher, folder / name]


class RemoteKernels:
    """Stands in for a build's table. It learns the size behind each address from `data_ptr`."""

    def __init__(self, command):
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lock, self.local = threading.Lock(), threading.local()

    def note_address(self, tensor):
        address = torch._C.TensorBase.data_ptr(tensor)
        vars(self.local).setdefault("sizes", {})[address] = tensor.nbytes
        return address

    def __getattr__(self, name):
        return lambda *arguments: self.call(name, arguments)

    def call(self, name, arguments):
        sizes, buffers, numbers = vars(self.local).pop("sizes"), {}, []
        for place, argument in enumerate(arguments):
            if not isinstance(argument, int):
                key, buffers[place,] = (place,), bytes(argument)
            elif argument and argument in sizes:
                key, buffers[argument] = argument, ctypes.string_at(argument, sizes[argument])
            else:
                numbers += [-1, argument]
                continue
            numbers += [list(buffers).index(key), 0]

        def block(data):
            return struct.pack("q", len(data)) + data

        request = [block(name.encode()), struct.pack("q", len(buffers))]
        request += [*map(block, buffers.values()), struct.pack(f"{len(numbers)}q", *numbers)]
        with self.lock:
            self.server.stdin.write(b"".join(request))
            self.server.stdin.flush()
            (result,) = struct.unpack("q", self.server.stdout.read(8))
            for key, sent in buffers.items():
                if (returned := self.server.stdout.read(len(sent))) != sent:
                    ctypes.memmove(key, returned, len(returned))
        return result


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=list(TARGETS), required=True)


def pytest_load_initial_conftests(early_config):
    name, patch = early_config.known_args_namespace.emulate, pytest.MonkeyPatch()
    kernels = RemoteKernels(build_server(name))
    patch.setattr(extension, "builds", lambda: {name: kernels})
    patch.setattr(extension, "chosen_isa", lambda: name)
    patch.setattr(torch.Tensor, "data_ptr", lambda tensor: kernels.note_address(tensor))
    early_config.add_cleanup(patch.undo)
    early_config.add_cleanup(kernels.server.communicate)
