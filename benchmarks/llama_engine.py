"""Runs a GGUF file in llama.cpp through its C interface, with one `llama_decode` a step."""

import ctypes
import os
import sys
import weakref
from functools import cache
from importlib.util import find_spec

import numpy as np

PACKAGES = ("llama-cpp-python", "gguf")
IS_INSTALLED = all(map(find_spec, ("llama_cpp", "gguf")))
HOW_TO_INSTALL = "needs llama.cpp; `make bench-generation` compiles it and runs the benchmark"

TOKENS_AT_ONCE = 256  # on a Zen 3, 128 to 1,024 read a prompt within 4% of each other
ERROR = 4  # in ggml_log_level


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
def print_errors(level, text, _):
    if level == ERROR:
        sys.stderr.write(text.decode(errors="replace"))


@cache
def library():
    import llama_cpp

    llama_cpp.llama_log_set(print_errors, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


@cache
def weights_in(file):
    llama = library()
    options = llama.llama_model_default_params()
    if not (weights := llama.llama_model_load_from_file(os.fsencode(file), options)):
        raise RuntimeError(f"llama.cpp could not load {file}")
    return weights


class Context:
    """A key-value cache for `sequences` of up to `length` tokens, all of which grow together.

    It holds float16, the default: float32 and Q8_0 are no faster than the best of float16.
    """

    def __init__(self, file, sequences, length, *, flash_attention):
        llama = self.llama = library()
        weights, capacity = weights_in(file), sequences * length
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max = capacity, sequences
        options.n_batch, options.n_ubatch = capacity, TOKENS_AT_ONCE
        options.flash_attn_type = int(flash_attention)
        options.no_perf = True
        self.context = llama.llama_init_from_model(weights, options)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not make a context for {file}")
        self.batch = llama.llama_batch_init(capacity, 0, 1)
        weakref.finalize(self, llama.llama_free, self.context)
        weakref.finalize(self, llama.llama_batch_free, self.batch)

        for place in range(capacity):  # a batch goes position by position
            self.batch.n_seq_id[place], self.batch.seq_id[place][0] = 1, place % sequences
        self.tokens, self.positions, self.wants_logits = (
            np.ctypeslib.as_array(field, (length, sequences))
            for field in (self.batch.token, self.batch.pos, self.batch.logits)
        )
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights))
        self.length = 0

    def set_threads(self, threads):
        self.llama.llama_set_n_threads(self.context, threads, threads)

    def crop(self, length):
        self.llama.llama_memory_seq_rm(self.llama.llama_get_memory(self.context), -1, length, -1)
        self.length = length

    def forward(self, ids, logits_to_keep=1):
        """Append `ids`, [sequences, tokens]. Return [sequences, logits_to_keep, vocabulary].

        The result is llama.cpp's own buffer, and is valid until the next call.
        """
        sequences, count = ids.shape
        self.batch.n_tokens = ids.size
        self.tokens[:count] = ids.T
        self.positions[:count] = np.arange(self.length, self.length + count)[:, None]
        self.wants_logits[:count] = 0
        self.wants_logits[count - logits_to_keep : count] = 1
        if status := self.llama.llama_decode(self.context, self.batch):
            raise RuntimeError(f"llama_decode returned {status}")
        self.length += count
        shape = logits_to_keep, sequences, self.vocabulary
        logits = np.ctypeslib.as_array(self.llama.llama_get_logits(self.context), shape)
        return logits.swapaxes(0, 1)

    def generate(self, ids, new_tokens):
        """Append `ids`, and return the `new_tokens` most likely ones, one after another."""
        written = [ids]
        for _ in range(new_tokens):
            written.append(self.forward(written[-1]).argmax(-1))
        return np.concatenate(written[1:], axis=1)
