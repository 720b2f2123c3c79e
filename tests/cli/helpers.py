from pathlib import Path

import torch
import transformers

UP = "model.layers.1.mlp.up_proj"
BRIEFLY = "--calibration text --samples 3 --length 16"


def loaded(name="out"):
    return transformers.AutoModelForCausalLM.from_pretrained(name)


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def inputs_for(name, length=16):
    from torchsparse_ext.cli.data.inputs import Inputs
    from torchsparse_ext.cli.hf_model import Pretrained

    source = Pretrained(name)
    return Inputs(source.load(None, torch.device("cpu")), source, length)


def data_for(name, path="text", samples=3, length=16, thorough=False, trains=False):
    """Return the batches that the command makes; by default, those for `BRIEFLY`."""
    return inputs_for(name, length).read(Path(path), [], samples, thorough=thorough, trains=trains)
