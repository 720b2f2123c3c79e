"""Prints DistilBERT's bytes in a process: dense, loaded from a file, and extra while loading."""

import gc
import importlib
import sys

import torch

import torchsparse_ext as tsx
from torchsparse_ext.utils.memory import release_freed_memory

from .memory import resident, start_peak_afresh
from .models import token_ids, untrained_distilbert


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
start_peak_afresh()
tsx.load(model, sys.argv[1])
print(dense, resident() - before, resident("VmHWM") - with_files)
