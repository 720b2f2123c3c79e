"""Prints the bytes that a new process holds for DistilBERT: dense, or loaded from a file."""

import gc
import importlib
import re
import sys
from pathlib import Path

import torch

import torchsparse_ext as tsx
from torchsparse_ext.memory import release_freed_memory

from .models import token_ids, untrained_distilbert


def resident():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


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
if len(sys.argv) > 1:
    tsx.load(model, sys.argv[1])
print(resident() - before)
