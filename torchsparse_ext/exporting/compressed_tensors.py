"""compressed-tensors, for vLLM and SGLang: a Transformers folder in the pack-quantized format.

    <layer>.weight_packed       int32 [N, ceil(K * bits / 32)]       the codes, lowest first
    <layer>.weight_scale        [N, groups], in the model's dtype
    <layer>.weight_zero_point   int32 [ceil(N * bits / 32), groups]  packed down the rows
    <layer>.weight_shape        int64 [2]

What is said of vLLM here was read in the source of its release 0.36.
"""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ..formats import Encoding, Matrix, dtype_name
from ..formats.bits import ceil_div, pack_bits, pad_last
from ..utils.errors import and_more
from .base import Exporter
from .pretrained import check_pretrained, named_tensors, save_configs
from .summary import ExportedLayer
from .weights import Weight, choose_for_each, code_bits, level_bits, recode, scales_as, take_rows

SHARD_BYTES = 1 << 30  # one shard is in memory at a time
_MARLIN_GROUP_SIZES = (128, 64, 32)
# vLLM joins each of these sets of neighbours into one layer, with one scheme.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("query", "key", "value"))
_STACKS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")
_EXPERTS = r"re:.*\.experts\.\d+\.\w+$"  # Transformers looks for a pattern with that word
_EXCLUDE = "exclude it from Quantize, or export to 'onnx'"


class Scheme(NamedTuple):
    bits: int
    group_size: int | None  # None is one group a row
    symmetric: bool

    @staticmethod
    def holding(encodings: list[Encoding]) -> "Scheme":
        """Return a scheme that holds all of them: 4 or 8 bits, as the fast kernels have."""
        bits = 4 if max(map(code_bits, encodings)) <= 4 else 8
        # A short last group is not allowed. The gcd with 0 leaves out a layer with one group a row.
        size = math.gcd(*(math.gcd(e.group_size, e.cols) * (e.groups > 1) for e in encodings))
        size = size and math.gcd(size, *(e.cols for e in encodings))
        fast = next((n for n in _MARLIN_GROUP_SIZES if size % n == 0), size)
        return Scheme(bits, fast if size else None, max(map(level_bits, encodings)) <= bits)

    def encoding(self, e: Encoding) -> Encoding:
        size = self.group_size or e.cols
        return replace(e, bits=self.bits, group_size=size, symmetric=self.symmetric)

    def to_json(self) -> dict[str, Any]:
        strategy = "group" if self.group_size else "channel"
        fields = {"num_bits": self.bits, "type": "int", "symmetric": self.symmetric}
        return fields | {"strategy": strategy, "group_size": self.group_size, "dynamic": False}

    def why_not_marlin(self, rows: int, cols: int) -> str | None:
        if self.group_size not in (None, *_MARLIN_GROUP_SIZES):
            return f"takes groups of 32, 64, 128 or a row, and not of {self.group_size}"
        if self.bits == 8 and not self.symmetric:
            return "takes no asymmetric 8-bit weights"
        if (rows % 64 or cols % 128) and (rows % 128 or cols % 64):
            return (
                "has tiles of 64 by 128, so it pads such a shape, or in older releases refuses it"
            )
        return None


class CompressedTensorsExporter(Exporter):
    def __init__(self, model: Any, weights: list[Weight], example: None = None) -> None:
        super().__init__(model, weights, example)
        built = check_pretrained(model, weights, "compressed-tensors")
        self.tensors, self.is_tied = _without_tied(model, named_tensors(model, weights))
        self.keys = {t: key for key, t in self.tensors.items() if isinstance(t, Weight)}
        self.parts = choose_for_each(self.keys, self._saved_parts)
        self.schemes: dict[Weight, Scheme] = {}
        slow: dict[str, list[str]] = {}
        for members in self._fused_sets():
            scheme = Scheme.holding([weight.encoding for weight in members])
            is_stack = members[0].layer.kind.is_stack
            if is_stack and not scheme.symmetric:
                raise ValueError(
                    f"{members[0].name}{and_more(members)}: Transformers reads no zero points for "
                    "experts; quantize them with symmetric=True, or grid='full_range'."
                )
            self.schemes |= dict.fromkeys(members, scheme)
            rows = sum(weight.encoding.rows for weight in members)
            rows = members[0].layer.weight_shape[1] if is_stack else rows
            if reason := scheme.why_not_marlin(rows, members[0].encoding.cols):
                slow.setdefault(reason, []).extend(weight.name for weight in members)
        if not self.schemes:
            raise ValueError(
                "compressed-tensors packs only quantized linear layers, and this model has none "
                "that it can; add a rule such as Quantize(..., bits=4, group_size=32)."
            )
        self.dtype = next(iter(self.schemes)).encoding.dtype
        choose_for_each(weights, self._check_dtype)
        choose_for_each(self.schemes, lambda w: scales_as(w.matrix(), w.encoding.dtype).shape)

        self.layers = list(map(self._record, weights))
        for reason, names in slow.items():
            self.caution(f"{names[0]}{and_more(names)}: vLLM's fast kernel, Marlin, {reason}.")
        if any(w.encoding.bits and _is_embedding(w) for w in weights):
            self.notes.append(
                "Embeddings, and a head that is tied to one, are decoded: vLLM reads a packed one "
                "only for some models, and cannot tie it."
            )
        if others := [
            key
            for key, p in model.named_parameters()
            if p.is_floating_point() and p.numel() and p.dtype != self.dtype
        ]:
            self.caution(
                f"{others[0]}{and_more(others)}: it is saved as it is, but a runtime may convert "
                f"it to {dtype_name(self.dtype)}, the dtype of the packed layers."
            )
        self.caution_of_dropped_input_grids("inputs stay floats")
        if _initializes_packed_layers(built, self.schemes):
            self.caution(
                f"Transformers cannot load a {type(model).__name__} in this format, as the class "
                "looks for the float weight of each layer to initialize it."
            )

    def _check_dtype(self, weight: Weight) -> None:
        if weight.encoding.dtype != self.dtype:
            raise ValueError(
                f"it is {dtype_name(weight.encoding.dtype)}, and a runtime loads every layer in "
                f"one dtype, here {dtype_name(self.dtype)}; call .float() on the model"
            )

    def _saved_parts(self, weight: Weight) -> dict[str, Tensor]:
        """Return the weight's names in a checkpoint, which runtimes go by, with each one's rows."""
        key, kind, shape = self.keys[weight], weight.layer.kind, weight.layer.weight_shape
        if not _is_packable(weight):
            return {}
        if not (key.endswith(_STACKS) or (kind.name == "linear" and key.endswith(".weight"))):
            found = "MultiheadAttention" if kind.name == "linear" else kind.name.replace("_", " ")
            raise ValueError(
                f"compressed-tensors packs only linear layers and experts, and this is a {found} "
                f"layer; {_EXCLUDE}"
            )
        # Each number is its row's, so what Transformers makes of these shows where the rows go.
        numbers = torch.arange(weight.encoding.rows)[:, None].expand(-1, weight.encoding.cols)
        saved = revert_weight_conversion(self.model, {key: kind.from_matrix(numbers, shape)})
        is_split = all(name.endswith(".weight") and t.dim() == 2 for name, t in saved.items())
        is_by_rows = is_split and all(torch.equal(t[:, 0], t[:, -1]) for t in saved.values())
        if not is_by_rows or not (
            kind.is_stack or torch.equal(next(iter(saved.values())), numbers)
        ):
            raise ValueError(
                "a checkpoint of this model holds the weight in another arrangement, which "
                f"Transformers cannot undo for a packed one; {_EXCLUDE}"
            )
        return {name.removesuffix(".weight"): t[:, 0].clone() for name, t in saved.items()}

    def _fused_sets(self) -> Iterator[list[Weight]]:
        """Yield the weights to pack, in sets that must share a scheme."""
        sets: dict[tuple[str, ...], list[Weight]] = {}
        stacks = tuple(key for key in self.tensors if key.endswith(_STACKS))
        for weight, key in self.keys.items():
            parent, _, own = key.removesuffix(".weight").rpartition(".")
            names = next((names for names in _FUSED if own in names), (own,))
            keys = tuple(f"{parent}.{name}.weight".lstrip(".") for name in names)
            keys = stacks if weight.layer.kind.is_stack else keys  # Transformers has one for all
            if self.parts[weight]:
                sets.setdefault(tuple(k for k in keys if k in self.tensors), []).append(weight)
        if partial := [members for keys, members in sets.items() if len(members) < len(keys)]:
            raise ValueError(
                f"{partial[0][0].name}{and_more(partial)}: it must share a scheme with others, as "
                "q, k and v must, or all experts, and not all of them are quantized; give Quantize "
                "all or none."
            )
        yield from sets.values()

    def _record(self, weight: Weight) -> ExportedLayer:
        e = weight.encoding
        if (scheme := self.schemes.get(weight)) is None:
            nbytes = e.rows * e.cols * e.dtype.itemsize
            return ExportedLayer.of(weight, dtype_name(e.dtype), replace(e, bits=None), nbytes)
        written, nbytes = scheme.encoding(e), 0
        for rows in map(len, self.parts[weight].values()):
            words = rows * ceil_div(e.cols * scheme.bits, 32)
            words += (not scheme.symmetric) * ceil_div(rows * scheme.bits, 32) * written.groups
            nbytes += 4 * words + rows * written.groups * e.dtype.itemsize
        return ExportedLayer.of(weight, f"W{scheme.bits}A16", written, nbytes)

    def write(self, path: Path) -> None:
        _save_shards(self._saved_tensors(), path)
        fields = {} if self.is_tied else {"tie_word_embeddings": False}
        save_configs(
            self.model, path.parent, **fields, dtype=self.dtype, quantization_config=self._config()
        )

    def _saved_tensors(self) -> Iterator[tuple[str, Tensor]]:
        plain = {key: t for key, t in self.tensors.items() if isinstance(t, Tensor)}
        yield from revert_weight_conversion(self.model, plain).items()
        for weight, key in self.keys.items():
            if (scheme := self.schemes.get(weight)) is None:
                floats = weight.layer.kind.from_matrix(weight.floats(), weight.layer.weight_shape)
                yield from revert_weight_conversion(self.model, {key: floats}).items()
                continue
            matrix = recode(weight.matrix(), scheme.encoding(weight.encoding))
            for name, rows in self.parts[weight].items():
                for part, tensor in _pack(take_rows(matrix, rows)).items():
                    yield f"{name}.weight_{part}", tensor

    def _config(self) -> dict[str, Any]:
        """Name each layer both as Transformers does and as a checkpoint does, for vLLM."""
        targets: dict[Scheme, dict[str, None]] = {}
        for weight, scheme in self.schemes.items():
            names = [_EXPERTS] if weight.layer.kind.is_stack else [weight.name, *self.parts[weight]]
            targets.setdefault(scheme, {}).update(dict.fromkeys(names))
        groups = [
            {"targets": list(names), "format": "pack-quantized", "weights": scheme.to_json()}
            for scheme, names in targets.items()
        ]
        packed = {name for names in targets.values() for name in names}
        linear = [name for name, m in self.model.named_modules() if isinstance(m, nn.Linear)]
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [name for name in linear if name not in packed],
        }


def _initializes_packed_layers(built: Any, weights: Iterable[Weight]) -> bool:
    """Try what `from_pretrained` does last, on a model whose packed layers have no `weight`."""
    for weight in weights:
        if not weight.layer.kind.is_stack:
            del built.get_submodule(weight.name).weight
    for module in built.modules():
        vars(module).pop("_is_hf_initialized", None)
    try:
        with torch.device("meta"):
            built.initialize_weights()
    except AttributeError:
        return True
    return False


def _is_embedding(weight: Weight) -> bool:
    return any(layer.kind.takes_indices for layer in weight.layers.values())


def _is_packable(weight: Weight) -> bool:
    """Return whether it has codes to keep. A weight that layers share can only be floats."""
    return bool(weight.encoding.bits) and not _is_embedding(weight) and len(weight.layers) == 1


def _without_tied(
    model: Any, tensors: dict[str, Tensor | Weight]
) -> tuple[dict[str, Tensor | Weight], bool]:
    """Leave out what the config ties on load, if the model has all those ties. Say if it has."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    if all(tensors.get(key) is tensors.get(source) for key, source in ties.items()):
        return {key: tensor for key, tensor in tensors.items() if key not in ties}, True
    return tensors, False


def _words(codes: Tensor, bits: int) -> Tensor:
    packed = pack_bits(codes, bits)
    return pad_last(packed, 4 * ceil_div(packed.shape[1], 4)).view(torch.int32)


def _pack(matrix: Matrix) -> dict[str, Tensor]:
    e, bits = matrix.encoding, cast(int, matrix.encoding.bits)
    parts = {"packed": _words(matrix.values, bits), "scale": scales_as(matrix, e.dtype)}
    if matrix.zero_points is not None:
        parts["zero_point"] = _words(matrix.zero_points.T, bits).T
    return parts | {"shape": torch.tensor([e.rows, e.cols])}


def _save_shards(tensors: Iterator[tuple[str, Tensor]], path: Path) -> None:
    """Write `path`, or if that would be too large, shards beside it and their index."""
    shards: list[list[str]] = []
    shard, shard_nbytes, total = dict[str, Tensor](), 0, 0

    def flush() -> None:
        save_file(shard, path.with_name(str(len(shards))), {"format": "pt"})
        shards.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and shard_nbytes + tensor.nbytes > SHARD_BYTES:
            flush()
            shard_nbytes = 0
        shard[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        shard_nbytes, total = shard_nbytes + tensor.nbytes, total + tensor.nbytes
    flush()
    if len(shards) == 1:
        path.with_name("0").rename(path)
        return
    files: dict[str, str] = {}
    for index, keys in enumerate(shards):
        name = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        path.with_name(str(index)).rename(path.with_name(name))
        files |= dict.fromkeys(keys, name)
    contents = {"metadata": {"total_size": total}, "weight_map": files}
    path.with_name(f"{path.name}.index.json").write_text(json.dumps(contents, indent=2) + "\n")


EXPORTER = CompressedTensorsExporter
