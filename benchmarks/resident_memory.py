"""Prints DistilBERT's resident memory: dense, after loading packed, and the peak added by load."""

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


# Warm up, so that imports and the libraries' own buffers are not counted as the model's.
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
