"""The pretrained models that the benchmarks download, with their rules and training step."""

import copy
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

import torchsparse_ext as tsx

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BLOCKS = r"\.layer\."
PRUNE = tsx.Prune(BLOCKS, sparsity=0.9)
INT4 = tsx.Quantize(BLOCKS + "|word_embeddings", bits=4)


@cache
def _pretrained():
    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT)


def distilbert():
    return copy.deepcopy(_pretrained())


def untrained_distilbert():
    return AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(DISTILBERT))


def token_ids(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def training_step(model, batch, compressor=None):
    """Return a function that runs one step of fused AdamW on `batch` and returns the loss.

    Dropout is seeded and the learning rate is zero, so every call gives the same, checkable loss.
    """
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)
    if compressor:
        compressor.attach(optimizer)

    def step():
        torch.manual_seed(0)
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
