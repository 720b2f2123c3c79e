"""Converts a Transformers model of the Llama architecture to llama.cpp's Q4_0.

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


def interleave_halves(weight, head_size):
    """Reorder each head's rows: Transformers rotates its two halves, and llama.cpp neighbours."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def write_float(model, file):
    import gguf

    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise ValueError("only a Llama model with unscaled rotary embeddings can be converted")
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    gguf_name = gguf_names(config)
    for name, weight in model.named_parameters():  # leaves out a tied head, as llama.cpp expects
        if ".q_proj." in name or ".k_proj." in name:
            weight = interleave_halves(weight, config.head_dim)
        writer.add_tensor(gguf_name(name), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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


def write_q4_0(model, file, importance=None):
    """Quantize with llama.cpp's own quantizer, which also chooses the type of each tensor."""
    llama = library()
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama.LLAMA_FTYPE_MOSTLY_Q4_0, torch.get_num_threads()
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
