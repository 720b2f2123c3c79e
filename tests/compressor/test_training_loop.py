"""The compressor inside the loops that people really write."""

import copy
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torchsparse_ext as tsx
from tests import models
from tests.models import logits, loss_of, start_run, tokens, train, training_layers
from tests.numerics import assert_outputs_close
from torchsparse_ext.pruning import ranking

RAMP = [tsx.Prune(nn.Linear, 0.5, schedule=tsx.Schedule(end=4))]


@pytest.mark.parametrize("criterion", ["magnitude", "snip_momentum", "movement"])
def test_accumulation_counts_optimizer_steps_and_matches_one_large_batch(criterion):
    rules = [tsx.Prune(nn.Linear, 0.5, criterion=criterion, schedule=tsx.Schedule(end=4))]
    whole, x = models.mlp(), torch.randn(5, 8, 48)
    split = copy.deepcopy(whole)
    for model, pieces in ((whole, 1), (split, 4)):
        compressor, optimizer = tsx.compress(model, rules), torch.optim.SGD(model.parameters(), 0.1)
        compressor.attach(optimizer)
        for batch in x:
            for piece in batch.chunk(pieces):
                (model(piece).square().mean() / pieces).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert compressor.steps == 5
    assert torch.equal(whole[0].mask, split[0].mask)
    assert_outputs_close(whole[0].weight, split[0].weight)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_gradient_scaler_skips_is_not_counted(fused):
    model, scaler = models.mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    compressor, counts = tsx.compress(model, RAMP), []
    compressor.attach(optimizer)
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(torch.randn(4, 48)).float().square().mean()
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        counts.append((compressor.steps, models.pruned_count(model[0])))
    assert counts == [(1, 888), (1, 888), (2, 1344)]


def test_wrapped_and_subclassed_optimizers_count_once():
    class Subclass(torch.optim.SGD):
        def step(self):
            return super().step()

    model = models.mlp()
    torch.optim.SGD(model.parameters())  # makes torch run the hooks in the base class too
    compressor, optimizer = tsx.compress(model, RAMP), Subclass(model.parameters())
    compressor.attach(mock.Mock(optimizer=optimizer))
    optimizer.step()
    assert compressor.steps == 1


def test_attaching_twice_or_stepping_both_ways_raises():
    model = models.mlp()
    compressor, optimizer = tsx.compress(model, RAMP), torch.optim.SGD(model.parameters())
    with pytest.raises(TypeError, match="found Sequential"):
        compressor.attach(model)
    handle = compressor.attach(optimizer)
    with pytest.raises(RuntimeError, match="already attached"):
        compressor.attach(optimizer)
    with pytest.raises(RuntimeError, match="not both"):
        compressor.step()
    handle.remove()
    optimizer.step()
    compressor.step()
    assert compressor.steps == 1
    with pytest.raises(RuntimeError, match="not both"):
        compressor.attach(optimizer)


def test_finishing_early_warns_and_keeps_the_current_state():
    model, _, compressor = start_run(models.Encoder)
    expected = logits(model)
    with pytest.warns(UserWarning, match="not reached") as caught:
        compressor.pack()
    text = " ".join(str(warning.message) for warning in caught)
    assert "short of 0.8" in text and "short of 4 bits" in text and "never stepped" in text
    assert_outputs_close(logits(model), expected)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant, autocast):
    plain = models.gpt2(use_cache=False)
    rules = [tsx.Prune("mlp", 0.6), tsx.Prune("attn", 0.6, criterion="movement")]
    rules += [tsx.Quantize("c_fc|wte", 4), tsx.Quantize("c_proj", 4, rounding="stochastic")]
    tsx.compress(plain, rules)
    recomputed = copy.deepcopy(plain)
    recomputed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, recomputed):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = loss_of(model, tokens())
        loss.backward()
    for ours, theirs in zip(plain.parameters(), recomputed.parameters(), strict=True):
        assert ours.grad.isfinite().all()
        assert_outputs_close(ours.grad, theirs.grad)


def test_momentum_and_decay_cannot_revive_a_pruned_weight():
    model, optimizer, compressor = start_run(models.bert)
    train(model, optimizer, range(7))
    masks = {name: layer.mask.clone() for name, layer in training_layers(model).items()}
    train(model, optimizer, range(5))
    for name, layer in training_layers(model).items():
        assert not layer.effective_weight()[~masks[name]].any()
        assert not layer.weight.grad[~masks[name]].any()
    compressor.finalize()
    assert not any(model.get_submodule(name).weight[~mask].any() for name, mask in masks.items())


def test_merging_a_low_rank_update_keeps_the_mask():
    layer = tsx.SparseLinear(32, 16, sparsity=0.75, bits=8)
    mask = layer.mask.clone()
    layer.weight.data += torch.randn(16, 2) @ torch.randn(2, 32)
    assert not tsx.PackedLinear.from_dense(layer).weight[~mask].any()


def test_only_update_steps_rank_the_weights():
    layer, schedule = nn.Linear(8, 8), tsx.Schedule(2, 12, every=5)
    compressor, ranked_at = tsx.compress(layer, [tsx.Prune("", 0.5, schedule=schedule)]), []
    with mock.patch.object(
        ranking, "topk_mask_preferring", wraps=ranking.topk_mask_preferring
    ) as op:
        for step in range(1, 20):
            layer(torch.randn(8))
            compressor.step()
            ranked_at += [step] * (op.call_count - len(ranked_at))
    assert ranked_at == [2, 7, 12]


def test_hundreds_of_mask_updates_keep_no_tensors_and_move_no_mask():
    def live_tensors():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    model = models.mlp()
    compressor = tsx.compress(model, [tsx.Prune(nn.Linear, 0.9, schedule=tsx.Schedule(end=300))])
    address, before = model[0].mask.data_ptr(), live_tensors()
    for _ in range(300):
        compressor.step()
    assert live_tensors() <= before and model[0].mask.data_ptr() == address


@pytest.mark.filterwarnings("error:.*raw weight")
@pytest.mark.parametrize("build", [models.gpt2, models.Encoder])
def test_a_compiled_model_follows_the_schedule_without_recompiling(build):
    torch.compiler.reset()
    runs, counter = [], CompileCounterWithBackend("aot_eager")
    for wrap in (lambda model: torch.compile(model, backend=counter, fullgraph=True), lambda m: m):
        torch.manual_seed(0)
        rules = [*models.scheduled_rules(), tsx.Prune("^head|wpe", 0.5)]
        model, optimizer, compressor = start_run(build, rules)
        if build is models.gpt2:  # torch 2.8 cannot trace the cache of transformers 5.20
            model.config.use_cache = False
        runs.append(train(wrap(model), optimizer, range(10)))
    assert counter.frame_count == 1
    assert runs[0] == pytest.approx(runs[1], rel=1e-3)

    packed = compressor.pack().eval()
    with torch.no_grad():
        compiled = torch.compile(packed, backend="aot_eager", fullgraph=True)
        assert_outputs_close(logits(compiled), logits(packed))
