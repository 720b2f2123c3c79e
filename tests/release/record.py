"""Writes a release's interface, pickles and exported programs, for later releases to be held to.

    python -m tests.release.record tests/fixtures/v2

Run it once, on the released commit. It never replaces a file.
"""

import copy
import io
import json
import pickle
import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import torchsparse_ext as tsx
from tests import models
from tests.release import interface
from torchsparse_ext.compat import deepspeed, modelscope

IDS = torch.tensor([[1, 4, 0, 7], [9, 2, 2, 10]])


def network():
    """Return a model with every kind of layer, made only of classes that libraries provide."""
    model = nn.Sequential()
    for name, module in {
        "embed": nn.Embedding(11, 16),
        "block": nn.TransformerEncoderLayer(16, 2, 12, 0.0, batch_first=True),
        "transposed": Conv1D(16, 16),
        "images": nn.Unflatten(2, (4, 4)),
        "convs": nn.Sequential(
            nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1), nn.Flatten(2)
        ),
        "mlp": nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))),
        "head": nn.Linear(16, 11, bias=False),
    }.items():
        model.add_module(name, module)
    model.head.weight = model.embed.weight
    return model.eval()


def rules():
    """Return rules that between them reach every transform, and every layout once packed."""
    ramp = tsx.Schedule(end=0.5)
    return [
        tsx.Quantize("embed", 8, group_size=8, symmetric=False),
        tsx.Prune("in_proj", 0.5, criterion="snip_momentum", schedule=ramp),
        tsx.Prune("out_proj", 0.5, pattern=tsx.Heads(), criterion="movement"),
        tsx.Prune("linear1", 0.25, pattern=tsx.Rows()),
        tsx.Prune("transposed", pattern="2:4", criterion=tsx.PST(rank=2, score_rank=2)),
        tsx.Prune(r"convs\.0", 0.25, pattern=tsx.Channels()),
        tsx.Quantize("convs", 4, rounding="stochastic", blend=1),
        tsx.Prune(r"mlp\.[01]", 0.75, scope="global", schedule=ramp),
        tsx.Prune(r"mlp\.2", 0.75, pattern="4x1", criterion=tsx.Magnitude(regrow=True)),
        tsx.Prune(r"mlp\.3", 0.25),
        tsx.Quantize(r"mlp\.[14]", 4, group_size=8),
        tsx.QuantizeActivations(r"mlp\.4|head", symmetric=False),
        tsx.QuantizeActivations(r"mlp\.1|convs\.2", static=True),
    ]


def trained(model):
    """Return the compressor of `model` after 2 of its 8 steps."""
    compressor = tsx.compress(model, rules(), total_steps=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    handle = compressor.attach(optimizer)
    for _ in range(2):
        model.train()(IDS).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    handle.remove()
    model.eval()
    return compressor


def small():
    return nn.Sequential(nn.Embedding(11, 8), nn.Linear(8, 8), nn.Linear(8, 4)).eval()


def technique(modules, shared, **params):
    groups = {"all": {"params": params, "modules": [modules]}}
    shared = {"enabled": True, "schedule_offset": 0, **shared}
    return {"shared_parameters": shared, "different_groups": groups}


DEEPSPEED = {
    "compression_training": {
        "weight_quantization": technique(
            "[12]", {"quantize_weight_in_forward": True}, start_bits=4, target_bits=4
        ),
        "activation_quantization": technique("2", {"range_calibration": "static"}, bits=8),
        "sparse_pruning": technique("1", {"method": "topk"}, dense_ratio=0.5),
    }
}
SNIP = {"method": "snip_momentum", "dense_ratio": 0.5, "schedule_offset_end": 4}


def on_deepspeed(config):
    torch.manual_seed(0)
    model = deepspeed.init_compression(small(), config)
    scheduler = deepspeed.compression_scheduler(model, config)
    scheduler.step(step_zero_check=True)
    for _ in range(2):
        model.train()(IDS).square().mean().backward()
        scheduler.step()
        model.zero_grad()
    return model.eval()


def stored_models():
    training = trained(network()).model
    snip = {"shared_parameters": {"enabled": True, "schedule_offset": 0, **SNIP}}
    with_pst = small()
    modelscope.convert_sparse_network(with_pst, weight_rank=2, mask_rank=2)
    modelscope.update_network_sparsity(with_pst, 0.5)
    return {
        "training": training,
        "packed": tsx.pack(copy.deepcopy(training)),
        "by_hand": nn.Sequential(
            tsx.SparseEmbedding(11, 8, bits=4), tsx.SparseConv1D(8, 8, sparsity=0.5)
        ),
        "deepspeed_training": on_deepspeed(DEEPSPEED),
        "deepspeed_snip": on_deepspeed({"compression_training": {"sparse_pruning": snip}}),
        "deepspeed_cleaned": deepspeed.redundancy_clean(on_deepspeed(DEEPSPEED), DEEPSPEED),
        "deepspeed_packed": tsx.pack(on_deepspeed(DEEPSPEED)),
        "modelscope": with_pst,
    }


def holding_its_compressor():
    """Return a model whose pickle holds its compressor and distillation, as its attributes."""
    torch.manual_seed(0)
    model = network()
    model.compressor = trained(model)
    model.distillation = tsx.Distillation(model, small(), hidden_weight=0)
    return model


def callbacks():
    """Return each trainer's callback. Importing the first changes Transformers, so this is last."""
    from torchsparse_ext.integrations import lightning, transformers

    rule = tsx.Prune("1", 0.5, schedule=tsx.Schedule(end=1.0))
    libraries = {"transformers": transformers, "lightning": lightning}
    return {k: v.CompressionCallback(tsx.compress(small(), rule)) for k, v in libraries.items()}


def names_in(value):
    """Return the classes and functions of this package that a pickle of `value` refers to."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("torchsparse_ext"):
                names.add(f"{module}:{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(value))).load()
    return sorted(names)


def export(model, path):
    with torch.no_grad():
        program = torch.export.export(model, (IDS,))
    for graph in (m.graph for m in program.graph_module.modules() if hasattr(m, "graph")):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds absolute paths
    torch.export.save(program, path)


def main(folder):
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    pickles, programs = folder / "pickles", folder / "programs"
    pickles.mkdir(parents=True)
    programs.mkdir()
    stored, outputs = stored_models(), {"ids": IDS}
    for name, model in stored.items():
        torch.save(model, pickles / f"{name}.pt")
        outputs[name] = model(IDS).detach()
    torch.save(holding_its_compressor(), pickles / "with_compressor.pt")
    torch.save({"rules": rules(), "report": tsx.report(stored["packed"])}, pickles / "values.pt")
    for name in ("training", "packed", "deepspeed_packed"):
        export(stored[name], programs / f"{name}.pt2")
    finished = copy.deepcopy(stored["training"])
    compressor = tsx.compress(finished, rules())
    for _ in range(6):
        compressor.step()
    outputs["finished"] = compressor.pack()(IDS).detach()
    save_file(outputs, pickles / "outputs.safetensors")

    criteria = ["wanda", tsx.SparseGPT(), tsx.Refit()]
    others = [
        [tsx.KeepLayers("layers", [0]), *(tsx.Prune(".", 0.5, criterion=c) for c in criteria)],
        [tsx.compress(small(), tsx.Prune(".", 0.5, criterion=c)).model for c in criteria],
        tsx.compress(models.gpt2(), tsx.Quantize(".", 4)).pack(),
        [rules(), tsx.report(stored["packed"]), *stored.values()],
        tsx.PackedLinear.from_dense(tsx.SparseConv1D(8, 8)),
    ]
    pickled_names = names_in(others)  # before the integration with transformers is imported
    signatures = interface.signatures()
    ops = [op for op in torch._C._dispatch_get_all_op_names() if op.startswith("torchsparse_ext:")]
    recorded = {
        "torch": torch.__version__.partition("+")[0],
        "signatures": signatures,
        "report_fields": interface.report_fields(),
        "flags": interface.flags(),
        "ops": interface.op_schemas(sorted(op.partition("::")[2] for op in ops)),
        "pickled_names": pickled_names,
    }
    sections = [f"{json.dumps(key)}: {one_entry_a_line(value)}" for key, value in recorded.items()]
    (folder / "interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
    torch.save(callbacks(), pickles / "callbacks.pt")


def one_entry_a_line(value):
    if isinstance(value, dict):
        entries = (f" {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + "\n}"
    return json.dumps(value, indent=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
