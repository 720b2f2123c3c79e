"""`Compressor.calibrate`: its batches, its caching, and what it survives."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchsparse_ext as tsx
from tests import models
from tests.calibration.helpers import BLOCKS, CRITERIA, calibrated, error, inputs, text
from tests.models import Snapshot, pruned_count
from torchsparse_ext import Prune, Quantize, QuantizeActivations
from torchsparse_ext.calibration import replay, stages
from torchsparse_ext.least_squares.moments import Moments

REFIT = Prune(BLOCKS, 0.5, criterion="refit")


def assert_same_weights(one, other, atol=0.0):
    torch.testing.assert_close(dict(one.state_dict()), dict(other.state_dict()), rtol=0, atol=atol)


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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(48, 64), nn.Linear(64, 48)

    def forward(self, x):
        return x + self.down(self.up(x).relu_())


class Stack(nn.Module):
    """`wiring` is how the blocks are connected."""

    def __init__(self, wiring="chain", depth=3):
        super().__init__()
        self.wiring, self.stem, self.head = wiring, nn.Linear(48, 48), nn.Linear(48, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        x, outputs = self.stem(x), []
        for block in [*self.blocks] * (2 if self.wiring == "twice" else 1):
            x = block(x).mul_(0.9) if self.wiring == "in place" else block(x)
            outputs.append(x)
        return self.head(sum(outputs) if self.wiring == "skips" else x)


def stack_case(wiring):
    return lambda: (Stack(wiring), Prune(nn.Linear, 0.5, criterion="refit"), inputs().split(256))


CASES = {wiring: stack_case(wiring) for wiring in ("chain", "skips", "twice", "in place")} | {
    "llama": lambda: (models.llama(), REFIT, text()),
    "t5": lambda: (models.t5(), REFIT, [{**b, "labels": b["input_ids"]} for b in text()]),
    "encoder": lambda: (models.Encoder(), REFIT, [models.tokens(batch=16)]),
    "resnet": lambda: (models.resnet(), REFIT, [torch.randn(16, 3, 32, 32)]),
}


@pytest.mark.parametrize("case", CASES)
def test_caching_blocks_changes_nothing(case, monkeypatch):
    dense, rule, batches = CASES[case]()
    cached = calibrated(dense, rule, batches)
    assert all(pruned_count(layer) for layer in models.training_layers(cached).values())
    monkeypatch.setattr(stages.Route, "_cheapest_replay", lambda *_: ({}, False))
    assert_same_weights(cached, calibrated(dense, rule, batches))


@pytest.mark.parametrize("part", ["", "blocks.1"])
def test_a_model_that_has_run_compiled_is_calibrated_as_any_other(part):
    model, rule = Stack().eval(), Prune(nn.Linear, 0.5, criterion="refit")
    expected, compressor = calibrated(model, rule, [inputs()]), tsx.compress(model, rule)
    model.get_submodule(part).compile(backend="eager")
    with torch.no_grad():
        model(inputs())
    compressor.calibrate([inputs()])
    assert_same_weights(model, expected)


def test_the_outputs_of_layers_that_have_run_are_not_held():
    model, outputs, held = Stack(depth=6), [], []

    def count(layer, args, output):
        held.append(sum(output() is not None for output in outputs))
        outputs.append(weakref.ref(output))

    compressor = tsx.compress(model, Prune("down", 0.5, criterion="wanda"))
    for block in model.blocks:
        block.down.register_forward_hook(count)
    compressor.calibrate([inputs()])
    assert max(held) <= 1


def test_the_work_on_a_block_does_not_grow_with_the_depth():
    counts = []
    for depth in (2, 6):
        model, calls = Stack(depth=depth), []
        compressor = tsx.compress(model, Prune(nn.Linear, 0.5, criterion="refit"))
        model.blocks[0].up.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        compressor.calibrate(inputs().split(256))
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_one_stages_statistics_and_one_blocks_activations_are_held_at_a_time(monkeypatch):
    held, add = [], Moments.add_

    def counting(self, *args):
        alive = gc.get_objects()
        outputs = [x for x in alive if type(x) is replay._Stored and not x.is_released]
        held.append((sum(type(x) is Moments for x in alive), len(outputs)))
        add(self, *args)

    monkeypatch.setattr(Moments, "add_", counting)
    gc.collect()
    calibrated(Stack(depth=4), Prune("down", 0.5, criterion="refit"), [inputs()])
    assert max(held) == (1, 2)  # an output for each stream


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
