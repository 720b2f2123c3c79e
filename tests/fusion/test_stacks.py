"""A deferred output never reaches the user."""

import pytest
import torch
import transformers
from torch import nn

from tests.fusion.models import DEPTH, check, inputs_for, packed, torch_encoder
from torchsparse_ext.fusion import runs


def classifier(name):
    return packed(name, auto=transformers.AutoModelForSequenceClassification)


@pytest.mark.parametrize("order", [(0, 0, 0), (0, 1, 0), (1, 1, 2)], ids=str)
def test_one_block_in_several_places(order):
    model = torch_encoder()
    model.layers = nn.ModuleList(model.layers[index] for index in order)
    calls = {(0, 0, 0): [1, 1, 1], (0, 1, 0): [1, 2], (1, 1, 2): [3]}[order]
    assert type(check(model, torch.randn(2, 5, 48), calls=calls)) is torch.Tensor


def test_a_head_that_returns_the_hidden_states():
    model = classifier("roberta")
    model.classifier = nn.Identity()
    assert type(check(model, **inputs_for(lengths=(9, 3))).logits) is torch.Tensor


def test_a_hook_beside_the_stack():
    model, seen = classifier("bert"), []
    model.bert.pooler.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    check(model, **inputs_for(lengths=(9, 3)))
    assert type(seen[1]) is torch.Tensor and seen[1].all()


@torch.no_grad()
def test_hidden_states_that_are_asked_for_by_position():
    model, x = packed("mpnet").encoder, torch.randn(2, 5, 48)
    _, states = model(x, None, False, True)
    assert [type(state) for state in states] == [torch.Tensor] * (DEPTH + 1)
    torch.testing.assert_close(states, model(x, output_hidden_states=True)[1])


@torch.no_grad()
def test_an_interrupt_leaves_no_scope_open(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = classifier("bert")
    check(model, **inputs_for())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs, "run_natively", interrupt)
        model(**inputs_for())
    model.bert.pooler = None
    assert type(model.bert(**inputs_for()).last_hidden_state) is torch.Tensor
