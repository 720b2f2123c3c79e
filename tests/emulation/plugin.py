"""Runs the op tests on a build of the CPU kernels that this processor cannot run itself.

    python -m pytest -p tests.emulation.plugin --emulate neon tests/ops -k native

The build is compiled into `server.cpp`, and every kernel call goes there by a pipe. Arm builds run
under qemu-user. QEMU has no AVX-512 or VNNI, so those are compiled against SIMDe's portable
intrinsics, which checks the kernels' logic at that width but not the compiler's code for it.
AMX's tiles are likewise plain C++, in `simde_intrinsics/tiles.h`.
"""

import ctypes
import struct
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from torchsparse_ext.backends.native import extension

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
BUILD = ROOT / "build" / "emulation"
FLAGS = ["-std=c++17", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp-simd", "-w"]
ARM = ["aarch64-linux-gnu-g++", "-O3", "-static"]
SIMDE = ["g++", "-O1", "-Wno-psabi", f"-I{HERE / 'simde_intrinsics'}"]


class Target(NamedTuple):
    """A row of `BUILDS` in setup.py, with the way to compile and start it here."""

    compiler: list
    launcher: tuple = ()
    base: str | None = None


TARGETS = {
    "neon": Target(ARM, ("qemu-aarch64", "-cpu", "cortex-a53")),
    "neondot": Target([*ARM, "-march=armv8.2-a+dotprod"], ("qemu-aarch64",), base="neon"),
    "avx2": Target(SIMDE),
    "avxvnni": Target(SIMDE, base="avx2"),
    "avx512": Target(SIMDE),
    "avx512vnni": Target(SIMDE, base="avx512"),
    "amx": Target([*SIMDE, "-DTSX_AMX"], base="avx512"),
}


def compile_command(name):
    compiler, _, base = TARGETS[name]
    vectors = base or name
    defines = [f"-DTSX_ISA={name}", f"-DTSX_BASE={vectors}", f"-DTSX_{vectors.upper()}"]
    return [*compiler, *FLAGS, *defines, *["-DTSX_DOT"] * bool(base)]


def compile_objects(name):
    """Compile what is stale of a build and of its base, and return all their objects."""
    base, folder = TARGETS[name].base, BUILD / name
    folder.mkdir(parents=True, exist_ok=True)
    sources = sorted(ROOT.glob("csrc/cpu/*.cpp"))
    sources = [
        s for s in sources if base is None or s.name.startswith(("integer_", "blocks.", "table."))
    ]
    headers = [*ROOT.glob("csrc/**/*.h"), *HERE.glob("**/*.h")]

    def compile_if_stale(source):
        output = folder / f"{source.stem}.o"
        newest = max(path.stat().st_mtime for path in (source, *headers))
        if not output.exists() or output.stat().st_mtime < newest:
            subprocess.run([*compile_command(name), "-c", source, "-o", output], check=True)
        return output

    inherited = compile_objects(base) if base else []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return [*inherited, *pool.map(compile_if_stale, sources)]


def build_server(name):
    objects, server = compile_objects(name), BUILD / name / "server"
    command = [*compile_command(name), HERE / "server.cpp", *objects, "-o", server]
    subprocess.run(command, check=True)
    return [*TARGETS[name].launcher, server]


class RemoteKernels:
    """Stands in for a build's table. It learns the size behind each address from `data_ptr`."""

    def __init__(self, command):
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.lock, self.local = threading.Lock(), threading.local()
        self.storages = weakref.WeakValueDictionary()  # for the addresses inside structs

    def note_address(self, tensor):
        address = torch._C.TensorBase.data_ptr(tensor)
        vars(self.local).setdefault("sizes", {})[address] = tensor.nbytes
        self.storages[address] = tensor.untyped_storage()
        return address

    def __getattr__(self, name):
        return lambda *arguments: self.call(name, arguments)

    def add_pointees(self, key, buffers):
        """Add the tensors that structs point to. Return the three numbers of each pointer."""
        pointers = []
        for word, (address,) in enumerate(struct.iter_unpack("Q", buffers[key])):
            if address and (storage := self.storages.get(address)) is not None:
                end = storage.data_ptr() + storage.nbytes()
                buffers[address] = ctypes.string_at(address, end - address)
                pointers += [list(buffers).index(key), 8 * word, list(buffers).index(address)]
        return pointers

    def call(self, name, arguments):
        sizes, buffers, numbers, pointers = vars(self.local).pop("sizes"), {}, [], []
        for place, argument in enumerate(arguments):
            if isinstance(argument, list):
                key, buffers[place,] = (place,), b"".join(map(bytes, argument))
                pointers += self.add_pointees(key, buffers)
            elif not isinstance(argument, int):
                key, buffers[place,] = (place,), bytes(argument)
            elif argument and argument in sizes:
                key, buffers[argument] = argument, ctypes.string_at(argument, sizes[argument])
            else:
                numbers += [-1, argument]
                continue
            numbers += [list(buffers).index(key), 0]

        numbers = [len(pointers) // 3, *pointers, *numbers]

        def block(data):
            return struct.pack("q", len(data)) + data

        request = [block(name.encode()), struct.pack("q", len(buffers))]
        request += [*map(block, buffers.values()), struct.pack(f"{len(numbers)}q", *numbers)]
        with self.lock:
            self.server.stdin.write(b"".join(request))
            self.server.stdin.flush()
            (result,) = struct.unpack("q", self.server.stdout.read(8))
            for key, sent in buffers.items():
                if (returned := self.server.stdout.read(len(sent))) != sent and type(key) is int:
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
