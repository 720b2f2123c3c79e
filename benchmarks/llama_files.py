"""Converts a Transformers model of the Llama architecture with llama.cpp's own quantizer.

The files hold no tokenizer, so llama.cpp must be given token ids.
"""

import ctypes
import os

import torch
from torch import nn

from .llama_engine import library


def gguf_names(config):
    """Return a function from the name of a weight in Transformers to its name in GGUF."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    return lambda name: names.get_name(name, try_suffixes=(".weight", ".bias"))


def write_float(model, file):
    from torchsparse_ext.exporting.gguf import GgufExporter

    class WithoutTokenizer(GgufExporter):
        def add_vocabulary(self, model, size):
            self.metadata["tokenizer.ggml.model"] = "none"

    WithoutTokenizer(model, weights=[]).write(file)


@torch.inference_mode()
def importance_matrix(model, windows):
    """Return what `llama-imatrix` collects: the mean square of each input of the blocks' layers."""
    gguf_name, means, hooks = gguf_names(model.config), {}, []
    for name, layer in model.base_model.layers.named_modules(prefix="model.layers"):
        if isinstance(layer, nn.Linear):
            mean = means[gguf_name(f"{name}.weight")] = torch.zeros(layer.in_features)

            def accumulate(_, inputs, mean=mean):
                mean += inputs[0].square().sum((0, 1)) / windows.numel()

            hooks.append(layer.register_forward_pre_hook(accumulate))
    for ids in windows.split(1):
        model.base_model(ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return means


def write_quantized(model, file, kind="Q4_0", importance=None):
    """Quantize with llama.cpp's own quantizer, which also chooses the type of each tensor."""
    llama = library()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    options.nthread = torch.get_num_threads()
    if importance:
        entry, floats = llama.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        entries = [
            entry(name.encode(), ctypes.cast(means.data_ptr(), floats), len(means))
            for name, means in importance.items()
        ]
        options.imatrix = (entry * (len(entries) + 1))(*entries)  # an empty entry ends the list

    float_file = file.with_name("float.gguf")
    write_float(model, float_file)
    if llama.llama_model_quantize(os.fsencode(float_file), os.fsencode(file), options):
        raise RuntimeError(f"llama.cpp could not quantize {float_file}")
    float_file.unlink()
