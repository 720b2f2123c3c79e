"""The extension is there: every other test of it would skip, and pass, without it."""

import os
import shutil

import pytest

import torchsparse_ext as tsx


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="needs a C++ compiler")
def test_the_extension_loads():
    native = tsx.backend_info()["backends"]["native"]
    assert native["available"], native["reason"]
