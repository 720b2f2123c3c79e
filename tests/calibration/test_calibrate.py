"""`Compressor.calibrate`: its batches, and what it survives."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsparse_ext as tsx
from tests import models
from tests.calibration.helpers import (
    BLOCKS,
    CRITERIA,
    Block,
    Stack,
    assert_same_weights,
    calibrated,
    error,
    inputs,
    text,
)
from tests.models import Snapshot, pruned_count
from torchsparse_ext import Prune, Quantize, QuantizeActivations

REFIT = Prune(BLOCKS, 0.5, criterion="refit")


def test_a_loader_with_labels_a_generator_and_a_custom_call_give_the_same():
    dense, x, rule = models.mlp(), inputs(), Prune(nn.Linear, 0.5, criterion="refit")
    expected = calibrated(dense, rule, x.split(128))
    loader = DataLoader(TensorDataset(x, torch.zeros(len(x))), 128)
    assert_same_weights(calibrated(dense, rule, loader), expected)
    assert_same_weights(calibrated(dense, rule, ({"input": b} for b in x.split(128))), expected)
    boxed = [{"pixels": batch} for batch in x.split(128)]
    with torch.inference_mode():
        tsx.compress(dense, rule).calibrate(boxed, lambda model, batch: model(batch["pixels"]))
    assert_same_weights(dense, expected)


@pytest.mark.parametrize("build", [models.bert, models.gpt2])
@pytest.mark.parametrize("form", ["dict", "tuple", "forward"])
def test_what_stands_under_the_padding_has_no_effect(build, form):
    dense, results = build(), []
    rules = [REFIT, Quantize(BLOCKS, 4, rounding="gptq"), QuantizeActivations(BLOCKS, static=True)]
    for filler in (0, 17):
        batches = [models.tokens(seed, batch=16).clamp(min=1) for seed in range(2)]
        mask = (torch.arange(10) < torch.arange(16)[:, None] % 8 + 3).long()
        batches = [(ids.masked_fill(mask == 0, filler), mask, torch.zeros(16)) for ids in batches]
        if form == "dict":
            batches = [{"input_ids": ids, "attention_mask": mask} for ids, _, _ in batches]
        forward = (lambda m, b: m(b[0], attention_mask=b[1])) if form == "forward" else None
        results.append(calibrated(dense, rules, batches, forward=forward))
    assert_same_weights(*results)


def test_a_tokenizers_output_works_with_labels_after_it_and_from_inference_mode():
    from transformers import BatchEncoding

    dense = models.llama()
    expected = calibrated(dense, REFIT, text())
    with torch.inference_mode():
        batches = [BatchEncoding(b | {"attention_mask": b["input_ids"] != 0}) for b in text()]
    assert_same_weights(calibrated(dense, REFIT, batches), expected)
    assert_same_weights(calibrated(dense, REFIT, [(b, torch.zeros(8)) for b in batches]), expected)


def test_labels_do_not_reach_the_options_of_a_transformers_model_that_takes_no_mask():
    dense, x = models.resnet().resnet, torch.randn(16, 3, 32, 32)
    rule = Prune(r"layer\.0\.convolution", 0.5, criterion="wanda")
    labelled = calibrated(dense, rule, [(x, torch.zeros(16))])
    assert_same_weights(labelled, calibrated(dense, rule, [x]))


def test_an_encoder_and_its_decoder_each_leave_out_their_own_padding():
    dense, results = models.t5(), []
    for filler in (0, 17):
        source, target = (models.tokens(seed, batch=16) for seed in range(2))
        masks = [(torch.arange(10) < length).long().expand(16, -1) for length in (8, 4)]
        batch = {
            "input_ids": source.masked_fill(masks[0] == 0, filler),
            "decoder_input_ids": target.masked_fill(masks[1] == 0, filler),
            "attention_mask": masks[0],
            "decoder_attention_mask": masks[1],
        }
        results.append(calibrated(dense, REFIT, [batch]))
    assert_same_weights(*results)


@pytest.mark.parametrize("part", ["", "blocks.1"])
def test_a_model_that_has_run_compiled_is_calibrated_as_any_other(part):
    model, rule = Stack().eval(), Prune(nn.Linear, 0.5, criterion="refit")
    expected, compressor = calibrated(model, rule, [inputs()]), tsx.compress(model, rule)
    model.get_submodule(part).compile(backend="eager")
    with torch.no_grad():
        model(inputs())
    compressor.calibrate([inputs()])
    assert_same_weights(model, expected)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("fault", ["dead", "repeated", "constant", "zero", "huge"])
def test_degenerate_inputs_leave_finite_weights_that_fit(criterion, fault):
    dense, x = nn.Linear(48, 16), inputs()
    if fault == "repeated":
        x = x[:, :4].repeat(1, 12)
    else:
        x[:, slice(None) if fault == "zero" else slice(8, None)] = 5.0 if fault == "constant" else 0
    x *= 1e8 if fault == "huge" else 1
    rules = [Prune("", 0.5, criterion=criterion, scope="row"), Quantize("", 8, rounding="gptq")]
    model = calibrated(dense, rules, [x])
    assert model.weight.isfinite().all() and pruned_count(model) == 384
    if criterion != "wanda" or fault not in ("repeated", "constant"):  # it cannot see redundancy
        assert error(model, dense, x) < 0.01


def test_too_little_data_is_a_warning():
    with pytest.warns(UserWarning, match=r"0 \(and 1 more\): too little data.*add batches"):
        model = calibrated(models.mlp(), Prune(nn.Linear, 0.5, criterion="refit"), [inputs(1)])
    assert model(inputs()).isfinite().all() and pruned_count(model[0]) == 1536


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(48, 48)
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x, output = self.stem(x), torch.zeros(len(x), 48)
        for index, expert in enumerate(self.experts[:2]):
            chosen = (x[:, 0] > 0) == bool(index)
            output[chosen] = expert(x[chosen])
        return output


def test_routed_tokens_are_not_mismatched_and_an_unused_layer_is_named():
    dense, x = Experts(), inputs(1024)
    with pytest.warns(UserWarning, match=r"experts\.2\.up \(and 1 more\): no batch reached it"):
        model = calibrated(dense, Prune(nn.Linear, 0.5, criterion="refit"), x.split(512))
    assert pruned_count(model.experts[2].up) == 1536
    assert error(model, dense, x) < 0.05


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_half_way_leaves_the_model_as_it_was(failure):
    rules = [Prune(nn.Linear, 0.5, criterion="refit"), Quantize(nn.Linear, 4, rounding="gptq")]
    model = Stack()
    compressor, snapshot = tsx.compress(model, rules), Snapshot(model)

    def forward(model, batch):
        if pruned_count(model.blocks[1].down):
            raise failure
        return model(batch)

    with pytest.raises(failure):
        compressor.calibrate([inputs()], forward)
    snapshot.assert_unchanged()
    assert model.training and all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not any("forward" in vars(m) or m._forward_hooks for m in model.modules())
    assert all(layer.quantization.enabled for layer in models.training_layers(model).values())


@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_nan_in_the_data_names_the_layer(criterion):
    x, model = inputs(), models.mlp()
    x[3, 3] = torch.nan
    compressor = tsx.compress(model, Prune(nn.Linear, 0.5, criterion=criterion))
    snapshot = Snapshot(model)
    with pytest.raises(ValueError, match="0: calibration met NaN"):
        compressor.calibrate([x])
    with pytest.raises(ValueError, match="found one Tensor; put it in a list"):
        compressor.calibrate(x)
    snapshot.assert_unchanged()


def test_autocast_and_a_forward_without_gradients_work():
    dense, x, rule = models.mlp(), inputs(), Prune(nn.Linear, 0.5, criterion="refit")
    with torch.autocast("cpu", torch.bfloat16):
        mixed = calibrated(dense, rule, [x])
    silent = calibrated(dense, rule, [x], forward=torch.no_grad()(lambda m, b: m(b) is None))
    plain = error(calibrated(dense, rule, [x]), dense, x)
    assert max(error(mixed, dense, x), error(silent, dense, x)) < 1.5 * plain


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    dense, rule = models.mlp(), Prune(nn.Linear, 0.5, criterion="wanda")
    calibrated(copy.deepcopy(dense), rule, [inputs()])
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    calibrated(dense, rule, [inputs()])
    assert "Calibrating" in capsys.readouterr().err


def test_an_error_closes_the_progress_bar(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    rule, stdout = Prune(nn.Linear, 0.5, criterion="wanda"), sys.stdout
    with pytest.raises(ValueError, match="calibration met NaN") as raised:
        calibrated(models.mlp(), rule, [inputs() * torch.nan])
    # An open bar redirects stdout, and the traceback still holds the frame that started it.
    assert raised.tb is not None and sys.stdout is stdout
