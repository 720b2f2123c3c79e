"""A parent that computes with its child's weight sees the compressed one."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchsparse_ext as tsx
from torchsparse_ext.nn.weight_readers import ANY_LAYER, weights_read_by

RULES = [tsx.Prune("", 0.7), tsx.Quantize("", 3, group_size=8)]


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16))


class Direct(Base):
    def forward(self, x):
        return self.b(F.linear(x, weight=self.a.weight, bias=self.a.bias))


class CallsItToo(Base):
    def forward(self, x):
        return self.b(self.a(x)) @ self.a.weight.T


class Joins(Base):
    def forward(self, x):
        return x @ self.joined

    @property
    def joined(self):
        return torch.cat([layer.weight for layer in (self.a, self.b[0])], 1)


def project(x, layer):
    return x @ layer.weight.t()


class ThroughAFunction(Base):
    def forward(self, x):
        return project(self.a(x), self.b[0])


class Inherits(Direct):
    def forward(self, x):
        return super().forward(x).relu()


class Nested(Base):
    def __init__(self):
        super().__init__()
        self.b = Direct()

    def forward(self, x):
        return self.b(x) @ self.a.weight @ self.b.a.weight


class Looks(Base):
    def forward(self, x):
        is_float = isinstance(self.a.weight, torch.Tensor)
        return self.b(self.a(x.to(self.a.weight.dtype) if is_float else x))


READERS = [Direct, CallsItToo, Joins, ThroughAFunction, Inherits, Nested]


def test_reads_are_found_in_the_code():
    found = [weights_read_by(cls) for cls in (Direct, Joins, Inherits, Looks, nn.Linear)]
    assert found == [{"a"}, {ANY_LAYER}, {"a"}, set(), set()]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("cls", READERS)
def test_what_is_scored_is_what_is_packed(cls, mode):
    model, x = cls(), torch.randn(4, 16)
    compressor = tsx.compress(model, RULES)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with mode():
        scored = [each(x) for each in (model, *copies)]
        packed = compressor.pack()(x)
    for output in scored:
        torch.testing.assert_close(output, packed)
    assert type(model) is cls


def test_its_gradient_is_masked():
    model = tsx.compress(Direct(), RULES).model
    model(torch.randn(4, 16)).sum().backward()
    assert torch.equal(model.a.weight.grad != 0, model.a.mask)


def test_it_holds_under_torch_compile():
    model, x = tsx.compress(Direct(), RULES).model, torch.randn(4, 16)
    torch.testing.assert_close(torch.compile(model, backend="eager")(x), model(x))


def test_a_write_reaches_the_raw_weight_or_raises():
    class Writes(Base):
        @torch.no_grad()
        def forward(self, through_view):
            (self.a.weight[:] if through_view else self.a.weight).mul_(2)

    model = tsx.compress(Writes(), RULES).model
    before = model.a.weight.clone()
    model(False)
    assert torch.equal(model.a.weight, 2 * before)
    with pytest.raises(RuntimeError, match="Writes wrote to a view"):
        model(True)


class Clamps(Base):
    def forward(self, x):
        with torch.no_grad():
            self.put_back(self.a.weight, self.a.weight.clamp(-9, 9))
        return self.b(self.a(x))


@pytest.mark.parametrize(
    "put_back",
    [
        torch.Tensor.copy_,
        lambda weight, values: weight.data.copy_(values),
        lambda weight, values: setattr(weight, "data", values),
        lambda weight, values: weight.__setitem__(..., values),
    ],
)
def test_a_constraint_in_forward_keeps_what_training_has_added_to_the_raw_weight(put_back):
    model = Clamps()
    model.put_back, raw = put_back, model.a.weight.detach().clone()
    tsx.compress(model, RULES)
    model(torch.randn(2, 16))
    torch.testing.assert_close(model.a.weight.detach(), raw)
