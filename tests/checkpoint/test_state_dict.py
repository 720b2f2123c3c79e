"""`load` fills in a model as torch's `load_state_dict` would, with every hook."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.checkpoint import state_dict


def build():
    return nn.Sequential(models.mlp(), nn.LayerNorm(8))


def with_hooks(calls):
    def before(module, state, prefix, *_):
        calls.append((prefix, list(state)))
        if prefix == "0.":
            state["0.2.bias"] = state["0.2.bias"] + 1

    model = build()
    for name, module in model.named_modules():
        module.register_load_state_dict_pre_hook(before)
        module.register_load_state_dict_post_hook(
            lambda _, keys, name=name: calls.append((name, repr(keys)))
        )
    return model


@pytest.mark.parametrize("has_hooks", [True, False])
def test_hooks_see_and_change_what_they_would_under_torch(tmp_path, monkeypatch, has_hooks):
    monkeypatch.setattr(state_dict, "_HAS_HOOKS", has_hooks)
    tsx.save(saved := build(), tmp_path / "m")
    ours, theirs = [], []
    loaded = tsx.load(with_hooks(ours), tmp_path / "m")
    (expected := with_hooks(theirs)).load_state_dict(saved.state_dict())
    assert ours == theirs and torch.equal(loaded[0][2].bias, saved[0][2].bias + 1)
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_models_own_load_state_dict_is_called(tmp_path):
    class Doubling(nn.LayerNorm):
        def load_state_dict(self, state, **options):
            return super().load_state_dict({k: 2 * v for k, v in state.items()}, **options)

    tsx.save(nn.LayerNorm(2), tmp_path / "m")
    assert tsx.load(Doubling(2), tmp_path / "m").weight.tolist() == [2, 2]


def test_a_tensor_that_does_not_fit_is_an_error():
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.bias"):
        state_dict.load_state_dict(build(), {"1.bias": torch.zeros(3)})


def compiled(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize(
    "wrap", [checkpoint_wrapper, compiled, lambda module: compiled(checkpoint_wrapper(module))]
)
def test_a_wrapped_block_is_loaded(tmp_path, wrap):
    saved = tsx.compress(build(), [tsx.Prune("0.0", 0.5)]).model
    tsx.save(saved, tmp_path / "m")
    model = build()
    tsx.load(nn.Sequential(wrap(model[0]), model[1]), tmp_path / "m")
    torch.testing.assert_close(model[0].state_dict(), saved[0].state_dict(), rtol=0, atol=0)
