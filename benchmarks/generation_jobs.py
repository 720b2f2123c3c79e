"""Greedy generation that can be repeated for timing, in Transformers and in llama.cpp."""

import time
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import torch

import torchsparse_ext as tsx

from . import llama_engine
from .decoders import prompt


class Case(NamedTuple):
    """Writing starts from a cache of all but the prompt's last token, and reading from nothing."""

    title: str
    sequences: int
    tokens: int
    steps: int = 1

    @property
    def shape(self):
        return self.sequences, self.tokens

    @property
    def is_writing(self):
        return self.steps > 1

    @property
    def cached_tokens(self):
        return self.tokens - 1 if self.is_writing else 0


class OurJob:
    def __init__(self, model, case):
        self.model, self.case, self.ids, self.cache = model, case, prompt(*case.shape), None
        if case.is_writing:
            prefilled = self.generate(self.ids[:, :-1], 1, return_dict_in_generate=True)
            self.cache = prefilled.past_key_values

    def generate(self, ids, steps, **options):
        """The end of text is looked for at every step, as usual, but has an id that never comes."""
        return self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=steps,
            do_sample=False,
            eos_token_id=self.model.config.vocab_size,
            pad_token_id=0,
            **options,
        )

    def rewind(self):
        if self.cache is not None:
            self.cache.crop(self.case.cached_tokens - self.cache.get_seq_length())

    def __call__(self, **options):
        self.rewind()
        return self.generate(self.ids, self.case.steps, past_key_values=self.cache, **options)

    def logits(self):
        """Return [sequences, steps, vocabulary], and the tokens that the steps were given."""
        output = self(return_dict_in_generate=True, output_logits=True)
        return torch.stack(output.logits, 1), output.sequences[:, self.case.cached_tokens : -1]

    @torch.no_grad()
    def unfused_logits(self, ids):
        self.rewind()
        with tsx.use_fusion(False):
            return self.model(ids, past_key_values=self.cache).logits

    def seconds_outside_forward(self):
        """Return what `generate` spends between two steps, and before and after them all."""
        marks = []
        hooks = [
            register(lambda *_: marks.append(time.perf_counter()))
            for register in (self.model.register_forward_pre_hook, self.model.register_forward_hook)
        ]
        self.rewind()
        marks.append(time.perf_counter())
        self()
        marks.append(time.perf_counter())
        for hook in hooks:
            hook.remove()
        first, *between, last = [end - start for start, end in pairwise(marks)][::2]
        return median(between), first + last


class LlamaJob:
    def __init__(self, file, case, *, flash_attention):
        self.case, self.ids = case, prompt(*case.shape).numpy()
        self.context = llama_engine.Context(
            file, case.sequences, case.tokens + case.steps - 1, flash_attention=flash_attention
        )
        if case.is_writing:
            self.rewind()
            self.context.forward(self.ids[:, :-1])

    def rewind(self):
        self.context.set_threads(torch.get_num_threads())
        self.context.crop(min(self.context.length, self.case.cached_tokens))

    def __call__(self):
        self.rewind()
        return self.context.generate(self.ids[:, self.case.cached_tokens :], self.case.steps)

    def first_logits(self):
        self.rewind()
        return torch.tensor(self.context.forward(self.ids[:, self.case.cached_tokens :])[:, 0])
