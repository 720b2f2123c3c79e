"""A checkpoint that is too large for memory gives the same folder as a small one."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import hub, models
from tests.cli.helpers import BRIEFLY, loaded

pytest.importorskip("typer", reason="needs the extra 'cli'")

from torchsparse_ext.cli import hf_model, streaming
from torchsparse_ext.utils import paging

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture
def as_if_large(monkeypatch):
    def start():
        monkeypatch.setattr(hf_model, "PAGED_FROM", 0)
        monkeypatch.setattr(paging, "_MIN_NBYTES", 1024)
        monkeypatch.setattr(paging, "_INTERVAL_SECONDS", 0.02)
        monkeypatch.setattr(paging, "_GROWTH_NBYTES", -(1 << 40))  # dropped at every chance

    return start


def contents(folder):
    """The order of a header's entries is left to chance, so the header is parsed."""
    found = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    end = 8 + int.from_bytes((weights := found["model.safetensors"])[:8], "little")
    return found | {"model.safetensors": (json.loads(weights[8:end]), weights[end:])}


def in_shards():
    hub.smollm().bfloat16().save_pretrained("large", max_shard_size="10KB")


def pickled():
    """With no dtype in its config, as in old checkpoints."""
    model = hub.distilgpt2().half()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("large")
    torch.save(model.state_dict(), "large/pytorch_model.bin")


def with_experts():
    """Transformers stacks these as it loads them."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    config = transformers.MixtralConfig(vocab_size=models.VOCAB, **sizes, **heads)
    transformers.MixtralForCausalLM(config).save_pretrained("large")


@pytest.mark.parametrize(
    ("save", "flags"),
    [
        (in_shards, ""),
        (in_shards, "--sparsity 0.5 --dtype float32"),
        (in_shards, f"--sparsity 0.7 {BRIEFLY}"),
        (lambda: hub.minilm().save_pretrained("large"), f"--goal size --bits 8 {BRIEFLY}"),
        (pickled, BRIEFLY),
        (with_experts, ""),
    ],
)
def test_the_result_is_that_of_the_work_in_memory(run, as_if_large, save, flags):
    save()
    hub.tokenizer().save_pretrained("large")
    whole = run(f"compress large --out whole {flags} --json")
    as_if_large()
    paged = run(f"compress large --out paged {flags} --json")
    assert contents("paged") == contents("whole")
    assert "forward_ms" in whole["after"].keys() - paged["after"].keys()
    assert paged["is_made_up"] or paged["fidelity"] == whole["fidelity"]
    assert sorted(os.listdir()) == ["in", "large", "paged", "text", "whole"]


def test_all_that_is_kept_for_every_layer_is_in_files(run, as_if_large, monkeypatch):
    from torchsparse_ext.checkpoint import saving
    from torchsparse_ext.compressor import compressor

    seen = []

    def spy_on(module, name, tensors_of):
        def spy(*args):
            large = [tensor for tensor in tensors_of(*args) if tensor.nbytes >= 1024]
            seen.append(bool(large) and all(map(paging._ACTIVE.get().holds, large)))
            return plain(*args)

        plain = getattr(module, name)
        monkeypatch.setattr(module, name, spy)

    as_if_large()
    spy_on(compressor, "pack_ties", lambda model, _: model.state_dict().values())
    spy_on(saving, "reduced_stacks", lambda model: model.buffers())
    spy_on(saving, "_stored_once", lambda state: state.values())
    run(f"compress in --out out --sparsity 0.5 --bits 8 {BRIEFLY}")
    assert seen == [True] * 3


def test_the_compare_verb_pages_a_large_original(run, as_if_large):
    run("compress in --out out")
    whole = run("compare in out --data text --json")
    as_if_large()
    paged = run("compare in out --data text --json")
    assert (paged["kl"], paged["speedup"]) == (whole["kl"], None) and paged["after"]["token_ms"]


def test_a_missing_weight_is_still_refused(run, as_if_large):
    from safetensors.torch import save_file

    weights = load_file("in/model.safetensors")
    del weights["model.norm.weight"]
    save_file({key: value.clone() for key, value in weights.items()}, "in/model.safetensors")
    as_if_large()
    assert "its files lack model.norm.weight" in run("compress in --out out", 1)


def test_one_block_at_a_time_is_on_the_device_and_its_changes_come_back(
    run, as_if_large, monkeypatch
):
    """A copy in plain memory stands for the device."""
    run(f"compress in --out whole --sparsity 0.5 {BRIEFLY}")
    as_if_large()
    counts, load = [], hf_model.Pretrained.load

    def load_with_a_mover(self, *args):
        model = load(self, *args)
        if not self.is_compressed:
            streaming.BlockMover(model, torch.device("cpu"))
            weights = [block.mlp.up_proj.weight for block in model.model.layers]
            holds = paging._ACTIVE.get().holds
            model.model.layers[1].mlp.register_forward_pre_hook(
                lambda *_: counts.append([not holds(weight) for weight in weights])
            )
        return model

    monkeypatch.setattr(streaming.BlockMover, "_to_device", lambda _, tensor: tensor.clone())
    monkeypatch.setattr(hf_model.Pretrained, "load", load_with_a_mover)
    run(f"compress in --out paged --sparsity 0.5 {BRIEFLY}")
    assert contents("paged") == contents("whole")
    assert counts and all(count == [False, True] for count in counts)


def test_loading_a_packed_folder_allocates_no_dense_weight(run):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        floats = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                self.floats = max(self.floats, 0 if result.is_meta else result.numel())
            return result

    run("compress in --out out")
    with Largest() as largest:
        model = loaded()
    assert 0 < largest.floats < model.model.layers[0].self_attn.q_proj.weight.numel() / 4
