"""Builds the native extension through a generated ninja file. Metadata is in pyproject.toml.

The extension links no libtorch, so the build needs only pybind11, ninja and a GCC or Clang. With
no compiler the package is installed without it; a compiler that fails is an error. The CUDA kernels
are added where nvcc is found, unless TORCHSPARSE_EXT_CUDA=0.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path("csrc")


class Build(NamedTuple):
    """One build of the CPU kernels, for one instruction set."""

    flags: list[str]
    # A build that adds a dot product of bytes to another compiles only the integer kernels again.
    base: str | None = None


# The builds for each architecture, slowest first. csrc/dispatch.cpp tests for the same features.
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2", "-mpopcnt"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {
    "avx2": Build(AVX2),
    "avxvnni": Build([*AVX2, "-mavxvnni"], base="avx2"),
    "avx512": Build(AVX512),
    "avx512vnni": Build([*AVX512, "-mavx512vnni"], base="avx512"),
    "amx": Build([*AVX512, "-mavx512vnni", "-mamx-tile", "-mamx-int8", "-DTSX_AMX"], base="avx512"),
}
ARM = {"neon": Build([]), "neondot": Build(["-march=armv8.2-a+dotprod"], base="neon")}
BUILDS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}
# The bindings and the dispatcher run on any processor, and read the baseline's declarations.
NO_ISA = ["-DTSX_ISA=baseline", "-DTSX_BASE=baseline"]

COMMON_FLAGS = [
    "-std=c++17",
    "-O3",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-fopenmp-simd",
    "-Wall",
    "-Wno-psabi",
    "-Wno-uninitialized",  # GCC 12 reports its own AVX-512 headers
    "-Wno-maybe-uninitialized",
    "-Wno-unknown-pragmas",
    "-Wno-unknown-warning-option",
]

# Machine code for Ampere, Ada and Hopper, and PTX from which the driver builds for later cards.
NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "-lineinfo",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
]


def environment_flags(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def find_compiler() -> list[str] | None:
    """The C++ compiler's command, or None unless it is a working GCC or Clang."""
    command = environment_flags("CXX") or ["c++"]
    usable = sys.platform != "win32" and shutil.which(command[0]) and compiles(command, "")
    return command if usable else None


def compiles(command: list[str], source: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text(source + "\nint main() {}\n")
        result = subprocess.run([*command, "probe.cpp"], cwd=folder, capture_output=True)
    return result.returncode == 0


def cpu_objects(compiler: list[str]) -> dict[str, tuple[Path, list[str]]]:
    """Return the source and flags of each object of the CPU kernels, in the order for linking."""
    known = {"baseline": Build([]), **BUILDS.get(platform.machine(), {})}
    builds = {name: b for name, b in known.items() if compiles([*compiler, *b.flags], "")}
    rows = " ".join(f"ROW({name})" for name in builds)
    objects = {"dispatch.o": (CSRC / "dispatch.cpp", [*NO_ISA, f"-DTSX_BUILDS(ROW)={rows}"])}
    # Where several builds emit the same standard-library function the linker keeps the first, so
    # those that the most processors can run go first.
    for name, (flags, base) in sorted(builds.items(), key=lambda row: row[1].base is not None):
        vectors = base or name
        defines = [f"-DTSX_ISA={name}", f"-DTSX_BASE={vectors}", f"-DTSX_{vectors.upper()}"]
        for source in sorted(CSRC.glob("cpu/*.cpp")):
            if base is None or source.name.startswith(("integer_", "blocks.", "table.")):
                dot = ["-DTSX_DOT"] * bool(base)
                objects[f"{name}/{source.stem}.o"] = (source, [*flags, *defines, *dot])
    return objects


def find_cuda() -> tuple[list[str], list[str]] | None:
    """nvcc's command and the flags that link its runtime, or None without CUDA 12 or later."""
    home = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    places = [str(home / "bin"), os.environ.get("PATH", "")]
    places = places if "CUDA_HOME" in os.environ else places[::-1]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(places))
    if nvcc is None or sys.platform != "linux" or os.environ.get("TORCHSPARSE_EXT_CUDA") == "0":
        return None
    command = [nvcc, *NVCC_FLAGS, *environment_flags("NVCCFLAGS")]
    # A dry run fails on an nvcc too old for these targets, and says where its libraries are.
    plan = subprocess.run([*command, "--dryrun", "probe.cu"], capture_output=True, text=True)
    if plan.returncode:
        print(f"torchsparse_ext: building without CUDA: {plan.stderr.strip()}", file=sys.stderr)
        return None
    folders = sorted(set(re.findall(r'-L([^"\s]+)', plan.stderr)))
    # Static and hidden, so that the module loads with no CUDA installed and never meets torch's.
    runtime = ["-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]
    return command, [*(f"-L{folder}" for folder in folders), *runtime]


class NinjaBuild(build_ext):
    """Compiles each CPU kernel once per instruction set, in parallel and incrementally."""

    def build_extension(self, ext: Extension) -> None:
        assert COMPILER is not None
        folder = Path(os.environ.get("TORCHSPARSE_EXT_BUILD_DIR", self.build_temp)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        python = [pybind11.get_include(), sysconfig.get_path("include")]
        compile_command = [*COMPILER, *COMMON_FLAGS, *environment_flags("CXXFLAGS")]
        link_command = [*COMPILER, "-shared", *environment_flags("LDFLAGS")]
        if sys.platform == "darwin":
            link_command += ["-undefined", "dynamic_lookup"]

        nvcc, cuda_runtime = find_cuda() or ([], [])
        cuda_objects = {f"cuda/{cu.stem}.o": cu for cu in sorted(CSRC.glob("cuda/*.cu")) if nvcc}

        binding_flags = ["-O2", *NO_ISA, *(f"-isystem{path}" for path in python)]
        binding_flags += ["-DTSX_CUDA"] * bool(nvcc)
        objects = {"bindings.o": (CSRC / "bindings.cpp", binding_flags), **cpu_objects(COMPILER)}

        def quoted(words: list[str]) -> str:
            return ninja.escape(shlex.join(words))

        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file)
            command = f"{quoted(compile_command)} $flags -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", command, "compile $out", depfile="$out.d", deps="gcc")
            command = f"{quoted(nvcc)} -MMD -MF $out.d -c $in -o $out"
            writer.rule("nvcc", command, "compile $out", depfile="$out.d", deps="gcc")
            command = f"{quoted(link_command)} $in {quoted(cuda_runtime)} -o $out"
            writer.rule("link", command, "link $out")
            for name, (source, flags) in objects.items():
                variables = {"flags": quoted(flags)}
                writer.build(name, "compile", str(source.resolve()), variables=variables)
            for name, source in cuda_objects.items():
                writer.build(name, "nvcc", str(source.resolve()))
            writer.build("_C.so", "link", [*objects, *cuda_objects])
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        if subprocess.run([program, "-C", folder]).returncode:
            remedy = " If nvcc failed, set TORCHSPARSE_EXT_CUDA=0 to build without it." * bool(nvcc)
            raise CompileError(f"the extension did not build; see the messages above.{remedy}")

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "_C.so", target)


COMPILER = find_compiler()
if COMPILER is None:
    print("torchsparse_ext: no GCC or Clang found; installing without kernels", file=sys.stderr)
sources = sorted(str(path) for path in CSRC.rglob("*.cpp"))
setup(
    ext_modules=[Extension("torchsparse_ext._C", sources)] if COMPILER else [],
    cmdclass={"build_ext": NinjaBuild},
)
