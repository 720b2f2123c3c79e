"""Prints DistilBERT's bytes in a process: dense, loaded from a file, and extra while loading."""

import gc
import importlib
import re
import sys
from pathlib import Path

import torch

import torchsparse_ext as tsx
from torchsparse_ext.memory import release_freed_memory

from .models import token_ids, untrained_distilbert


def resident(field="RssAnon"):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run(model):
    with torch.inference_mode():
        model.eval()(token_ids(4, 48))


# Imports, and the libraries' own buffers, are not the model's.
run(untrained_distilbert())
importlib.import_module("torchsparse_ext.checkpoint.manifest")
gc.collect()
release_freed_memory()
before = resident()
model = untrained_distilbert()
dense, with_files = resident() - before, resident("VmRSS")
Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
tsx.load(model, sys.argv[1])
print(dense, resident() - before, resident("VmHWM") - with_files)
