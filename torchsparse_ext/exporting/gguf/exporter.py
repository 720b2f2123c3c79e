"""Plans a GGUF file, and writes it one tensor at a time."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from ...utils.errors import and_more, located
from ..base import Exporter
from ..pretrained import (
    check_pretrained,
    named_tensors,
    source_folder,
    why_no_tokenizer,
    why_tokenizer_is_stale,
)
from ..summary import ExportedLayer
from ..weights import Weight, choose_for_each, take_rows
from .architectures import ARCHITECTURES, hyperparameters
from .blocks import BlockType, choose_block_type
from .tensors import Entry, entries
from .vocabulary import Vocabulary

_FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# A file is labelled by its commonest type. Most of those labels are "MOSTLY_" and the type.
_FILE_TYPES = {
    "F32": "ALL_F32",
    "Q3_K": "MOSTLY_Q3_K_S",
    "Q4_K": "MOSTLY_Q4_K_S",
    "Q5_K": "MOSTLY_Q5_K_S",
}
_WITH_VISION = ("gemma3", "mistral3")  # models whose language model is at this prefix:
_LANGUAGE_MODEL = "model.language_model."


class GgufExporter(Exporter):
    def __init__(self, model: Any, weights: list[Weight], example: None = None) -> None:
        super().__init__(model, weights, example)
        check_pretrained(model, weights, "GGUF")
        tensors, config = named_tensors(model, weights), model.config
        if config.model_type in _WITH_VISION:
            tensors, config = self._language_model(tensors), config.text_config
        if config.model_type not in ARCHITECTURES or "lm_head.weight" not in tensors:
            raise ValueError(
                f"{type(model).__name__} cannot be exported to GGUF, which takes causal language "
                f"models of the types {', '.join(ARCHITECTURES)}; export it to 'onnx'."
            )
        self.architecture = ARCHITECTURES[config.model_type]
        self.metadata = hyperparameters(config, self.architecture)
        self.entries = list(entries(tensors, config, self.architecture))
        parts: dict[Weight, list[Entry]] = {}
        for entry in self.entries:
            if isinstance(entry.source, Weight):
                parts.setdefault(entry.source, []).append(entry)
        self.weights = [weight for weight in weights if weight in parts]
        in_blocks = [w for w in self.weights if w.encoding.bits and not parts[w][0].is_float32]
        self.block_types = choose_for_each(in_blocks, lambda w: choose_block_type(w.matrix()))
        self.chat_template: Any = None
        self.add_vocabulary(model, config.vocab_size)

        self.layers = [self._record(weight, parts[weight]) for weight in self.weights]
        self.note_float32_products()
        self.caution_of_dropped_input_grids("llama.cpp rounds inputs to 8 bits in its own way")
        if (length := self.metadata["{arch}.context_length"]) < config.max_position_embeddings:
            self.caution(
                f"llama.cpp has no sliding window for this model, so the file's context length is "
                f"one window, {length:,} tokens. Past that, its outputs would differ."
            )

    def _language_model(self, tensors: dict[str, Tensor | Weight]) -> dict[str, Tensor | Weight]:
        if rest := [key for key in tensors if not key.startswith((_LANGUAGE_MODEL, "lm_head."))]:
            self.caution(
                f"{rest[0]}{and_more(rest)}: left out, as the file holds the language model alone."
            )
        kept = {key: tensor for key, tensor in tensors.items() if key not in rest}
        return {key.replace(_LANGUAGE_MODEL, "model."): tensor for key, tensor in kept.items()}

    def add_vocabulary(self, model: Any, size: int) -> None:
        folder = source_folder(model)
        if reason := why_no_tokenizer(model, folder):
            raise ValueError(f"A GGUF file holds its tokenizer. {reason}")
        assert folder is not None
        with located(str(model.name_or_path)):
            vocabulary = Vocabulary(folder, model, size)
        self.metadata |= vocabulary.metadata
        self.metadata["general.name"] = Path(model.name_or_path).resolve().name
        self.chat_template = vocabulary.chat_template
        self.notes += vocabulary.notes
        if reason := why_tokenizer_is_stale(model, folder):
            self.caution(reason)

    def _block_type(self, entry: Entry) -> BlockType | None:
        return self.block_types.get(entry.source) if isinstance(entry.source, Weight) else None

    def _type(self, entry: Entry) -> Any:
        if block_type := self._block_type(entry):
            return gguf.GGMLQuantizationType[block_type.name]
        return gguf.GGMLQuantizationType[_FLOAT_TYPES[_float_dtype(entry)]]

    def _nbytes(self, entry: Entry) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(entry.shape, self._type(entry)))

    def _record(self, weight: Weight, parts: list[Entry]) -> ExportedLayer:
        block_type, e = self.block_types.get(weight), weight.encoding
        written = block_type.encoding(e) if block_type else replace(e, bits=None)
        nbytes = sum(map(self._nbytes, parts))
        return ExportedLayer.of(weight, self._type(parts[0]).name, written, nbytes)

    def write(self, path: Path) -> None:
        with closing(gguf.GGUFWriter(path, self.architecture.name)) as writer:
            self._add_metadata(writer)
            for entry in self.entries:
                nbytes, kind = self._nbytes(entry), self._type(entry)
                writer.add_tensor_info(entry.name, entry.shape, np.dtype("f4"), nbytes, kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for entry in self.entries:
                writer.write_tensor_data(self._bytes(entry).numpy())

    def _add_metadata(self, writer: Any) -> None:
        counts = Counter[str]()
        for entry in self.entries:
            counts[self._type(entry).name] += entry.name.startswith("blk.") * math.prod(entry.shape)
        ((commonest, _),) = counts.most_common(1)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in self.metadata.items():
            adders[type(value)](key.format(arch=self.architecture.name), value)
        if isinstance(template := self.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)

    def _bytes(self, entry: Entry) -> Tensor:
        source, rows = entry.source, entry.rows
        if isinstance(source, Weight) and (block_type := self._block_type(entry)):
            matrix = source.matrix()
            return block_type.pack(matrix if rows is None else take_rows(matrix, rows))
        floats = source.floats() if isinstance(source, Weight) else source.detach().cpu()
        if rows is not None:
            floats = floats.flatten(0, max(floats.dim() - 2, 0))[rows]
        return floats.to(_float_dtype(entry)).contiguous().view(torch.uint8)


def _float_dtype(entry: Entry) -> torch.dtype:
    source = entry.source
    dtype = source.encoding.dtype if isinstance(source, Weight) else source.dtype
    return torch.float32 if entry.is_float32 or dtype not in _FLOAT_TYPES else dtype
