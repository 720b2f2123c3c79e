"""The extension is there: every other test of it would skip, and pass, without it."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import torchsparse_ext as tsx


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="needs a C++ compiler")
def test_the_extension_loads():
    native = tsx.backend_info()["backends"]["native"]
    assert native["available"], native["reason"]


@pytest.mark.skipif("libasan" not in os.environ.get("LD_PRELOAD", ""), reason="needs a sanitizer")
def test_a_sanitized_run_has_the_sanitized_build():
    binary = Path(sys.modules["torchsparse_ext._C"].__file__).read_bytes()
    assert b"__asan_load" in binary and b"__ubsan_handle" in binary


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's torch is known to bring OpenMP")
def test_the_kernels_find_torchs_threads_whichever_compiler_built_them():
    native = tsx.backend_info()["backends"]["native"]
    assert not native["available"] or native["openmp"]
