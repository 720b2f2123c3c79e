"""Puts one random fault at a time into JSON, tensors or bytes."""

import copy
import math

import torch
from hypothesis import strategies as st

NUMBERS = [-1, 0, 1, 2, 3, 7, 8, 9, 255, 2**31, 2**32 + 4, 2**63, 10**400]
NUMBERS += [0.5, 1.0, 4.0, -0.0, 1e-45, 3e38, -3e38, 1e308, math.inf, math.nan]
TEXTS = ["", ".", "(", "a{99999999999}", "2:4", "0:0", "4x1", "1x99999999999", "90%", "\ud800"]
TEXTS += ["rows", "heads", "pst", "refit", "gptq", "global", "row", "deepspeed", "float16"]
ODD_VALUES = [*NUMBERS, *TEXTS, None, True, False, [], {}, [[]], [0, 0], [-3e38, 3e38], {"": {}}]

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.complex64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn]


def places(tree):
    """List the (container, key) of everything below `tree`."""
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    return [place for key in keys for place in [(tree, key), *places(tree[key])]]


def damage_json(rng, tree):
    """Damage in place. Half of the new values come from elsewhere in it, so they look right."""
    if not (found := places(tree)):
        return
    (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
    action = rng.randrange(8)
    if action == 0:
        del holder[key]
    elif action == 1 and isinstance(holder, dict):
        holder[str(other_key)] = holder.pop(key)
    elif action == 2 and isinstance(holder, dict):
        holder[str(other_key)] = copy.deepcopy(other[other_key])
    elif action == 3 and type(holder[key]) is int:
        holder[key] += rng.choice([-2, -1, 1, 2, holder[key]])
    elif action == 4:
        alike = [h[k] for h, k in found if type(h[k]) is type(holder[key])]
        holder[key] = copy.deepcopy(rng.choice(alike))
    else:
        holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))


def damage_tensors(rng, tensors):
    """Replace, move or drop one entry, without writing to any tensor."""
    key, other = rng.choice(list(tensors)), rng.choice(list(tensors))
    tensor, action = tensors[key], rng.randrange(10)
    flat = tensor.flatten()
    if action == 0:
        del tensors[key]
    elif action == 1:
        tensors[key] = tensors[other].clone()
    elif action == 2:
        prefix, name = other.rpartition(".")[0], key.rpartition(".")[2]
        tensors[f"{prefix}.{name}".lstrip(".")] = tensor.clone()
    elif action == 3:
        tensors[key] = tensor.real.to(rng.choice(DTYPES))
    elif action == 4:
        shapes = [flat[1:], flat[:0], flat.repeat(2), tensor[None], flat, tensor.transpose(0, -1)]
        tensors[key] = rng.choice(shapes).clone(memory_format=torch.contiguous_format)
    elif tensor.numel():
        raw = bytearray(flat.contiguous().view(torch.uint8).tolist())
        raw = (
            bytearray([rng.choice([0, 2, 127, 255])] * len(raw)) if action == 5 else flip(rng, raw)
        )
        as_bytes = torch.tensor(list(raw), dtype=torch.uint8)
        tensors[key] = as_bytes.view(tensor.dtype).view(tensor.shape)


def flip(rng, raw):
    raw = bytearray(raw)
    raw[rng.randrange(len(raw))] ^= 1 << rng.randrange(8)
    return raw


def damage_bytes(rng, raw, pieces=(b"0", b"9", b"-", b"\0", b"\xff")):
    start, action = rng.randrange(len(raw) + 1), rng.randrange(6)
    if action == 0:
        return raw[:start] + raw[start + rng.randrange(1, 20) :]
    if action in (1, 2) and raw:
        return bytes(flip(rng, raw))
    return raw[:start] + rng.choice(pieces) + raw[start + (action == 3) :]


# Uniform draws from a seed, since hypothesis's own favour the first few places of a long list.
rngs = st.randoms(use_true_random=True)
