"""GGUF, for llama.cpp: one file with the weights, the hyperparameters and the tokenizer."""

from .exporter import GgufExporter

EXPORTER = GgufExporter
