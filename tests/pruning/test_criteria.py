"""Criteria that learn, or let weights return."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.optim.optimizer import _global_optimizer_post_hooks

import torchsparse_ext as tsx
from tests import models
from tests.model.test_resume import through_pickle
from tests.models import Snapshot, logits, start_run, train, training_layers
from tests.numerics import assert_outputs_close

CRITERIA = {
    "movement": "movement",
    "snip_momentum": "snip_momentum",
    "pst": tsx.PST(rank=2, score_rank=2),
    "regrow": tsx.Magnitude(regrow=True),
}
every_criterion = pytest.mark.parametrize("criterion", CRITERIA.values(), ids=CRITERIA)
pytestmark = pytest.mark.filterwarnings(
    "error:.*(not reached|raw weight|stays dense|learned nothing)"
)


def one_layer(criterion, **options):
    layer = nn.Linear(12, 8)
    return layer, tsx.compress(layer, [tsx.Prune("", 0.5, criterion=criterion, **options)])


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def top_half(scores):
    return scores >= scores.flatten().sort().values[scores.numel() // 2]


@every_criterion
def test_scores_that_know_nothing_fall_back_on_magnitude(criterion):
    layer, _ = one_layer(criterion)
    assert torch.equal(layer.mask, top_half(layer.weight.abs()))


def test_movement_scores_get_the_gradient_of_the_mask_and_rank_with_their_sign():
    (layer, compressor), x = one_layer("movement"), torch.randn(5, 12)
    mask, weight = layer.mask.float().requires_grad_(), layer.weight.detach().requires_grad_()
    (layer(x).square().sum() + F.linear(x, weight * mask, layer.bias).square().sum()).backward()
    assert_outputs_close(layer.pruning.scores.grad, mask.grad)
    assert_outputs_close(layer.weight.grad, weight.grad)
    layer.pruning.scores.data = -mask.grad
    compressor.step()
    assert torch.equal(layer.mask, top_half(-mask.grad))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("how", ["attach", "by hand", "closure"])
def test_snip_momentum_sums_weight_times_gradient_from_before_each_step(how, set_to_none):
    layer, compressor = one_layer(tsx.SnipMomentum(momentum=0.5), schedule=tsx.Schedule(3))
    optimizer, expected = torch.optim.SGD(layer.parameters(), 0.5), 0
    hooks = len(_global_optimizer_post_hooks)
    if how != "by hand":
        compressor.attach(optimizer)
    for x in torch.randn(3, 5, 12):
        (grad,) = torch.autograd.grad(layer(x).square().mean(), layer.weight)
        expected = 0.5 * expected + (layer.weight * grad).abs().detach()

        def backward(x=x):
            layer(x).square().mean().backward()

        optimizer.step(backward) if how == "closure" else (backward(), optimizer.step())
        optimizer.zero_grad(set_to_none)
        torch.optim.SGD(nn.Linear(1, 1).parameters()).step()
        if how == "by hand":
            compressor.step()
        assert len(_global_optimizer_post_hooks) == hooks
    assert_outputs_close(layer.pruning.scores, expected)
    assert torch.equal(layer.mask, top_half(expected))


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_does_not_show_in_the_scores(fused, by_hand):
    runs, x = [], torch.randn(5, 12)
    for factors, scaling in (([1, torch.inf, 1], True), ([1, 1], False)):
        torch.manual_seed(0)
        layer, compressor = one_layer("snip_momentum")
        optimizer = torch.optim.AdamW(layer.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", enabled=scaling)
        if not by_hand:
            compressor.attach(optimizer)
        for factor in factors:
            scaler.scale(layer(x).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
            if by_hand and factor == 1:
                compressor.step()
        runs.append(layer.pruning.scores)
    assert_outputs_close(*runs)


def test_pst_has_the_gradients_of_its_formula():
    criterion = tsx.PST(rank=2, scale=0.5, score_rank=3, score_scale=2.0, offset_scale=0.25)
    (layer, compressor), x = one_layer(criterion), torch.randn(5, 12)
    own = [nn.init.normal_(factor, std=0.3) for factor in layer.pruning.parameters()]
    compressor.step()
    u, v, a, b, r, c = twins = [factor.detach().requires_grad_() for factor in own]
    updated = layer.weight + 0.5 * u @ v
    scores = updated.abs() + 2 * a @ b + 0.25 * (r[:, None] + c)
    expected = F.linear(x, updated * (top_half(scores) + (scores - scores.detach())), layer.bias)
    assert_outputs_close(layer(x), expected)
    (layer(x).square().sum() + expected.square().sum()).backward()
    assert_outputs_close([factor.grad for factor in own], [twin.grad for twin in twins])


def test_pst_freezes_the_layer_until_its_update_is_merged():
    model, x = models.mlp(), torch.randn(5, 48)
    model[2].bias.requires_grad = False
    optimizer, before = torch.optim.AdamW(model.parameters(), 0.01), model[0].weight.clone()
    compressor = tsx.compress(model, [tsx.Prune(nn.Linear, 0.5, criterion="pst")])
    compressor.attach(optimizer)
    for _ in range(3):
        step(model, optimizer, x)
    assert torch.equal(model[0].weight, before) and model[0].weight not in optimizer.state
    expected, mask = model(x), model[0].mask
    compressor.finalize()
    assert_outputs_close(model(x), expected)
    assert torch.equal(model[0].weight != 0, mask) and (model[0].weight != before)[mask].all()
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False]
    assert len(optimizer.param_groups[0]["params"]) == 4 and not optimizer.state


def test_with_regrowth_pruned_weights_learn_and_return_after_the_schedule_ends():
    layer, compressor = one_layer(tsx.Magnitude(regrow=True), schedule=tsx.Schedule(every=2))
    x, pruned = torch.randn(5, 12), ~layer.mask
    layer(x).sum().backward()
    assert_outputs_close(layer.weight.grad, x.sum(0).expand(8, 12))
    layer.weight.data[pruned] = 9
    compressor.step()
    assert torch.equal(layer.mask, ~pruned)
    compressor.step()
    assert torch.equal(layer.mask, pruned)


@pytest.mark.parametrize("criterion", ["magnitude", *CRITERIA.values()])
def test_a_layer_says_whether_it_needs_the_dense_gradient(criterion):
    layer, _ = one_layer(criterion)
    assert layer.needs_dense_gradient == (criterion not in ("magnitude", "snip_momentum"))


@every_criterion
def test_any_criterion_works_with_any_pattern_and_scope(criterion):
    patterns = ["unstructured", "2:4", "4x2", tsx.Rows([])]
    for pattern, scope in itertools.product(patterns, ["layer", "row", "global"]):
        if scope == "row" and isinstance(pattern, tsx.Rows):
            continue
        model, x = models.mlp(16, 24), torch.randn(5, 16)
        options = {"pattern": pattern, "scope": scope, "schedule": tsx.Schedule(end=2)}
        compressor = tsx.compress(
            model, [tsx.Prune(nn.Linear, 0.5, criterion=criterion, **options)]
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        compressor.attach(optimizer)
        for _ in range(3):
            step(model, optimizer, x)
        masks, expected = [model[0].mask, model[2].mask], model(x)
        if isinstance(pattern, tsx.Rows):
            assert sum(mask.all(1).sum() for mask in masks) == (24 + 8) // 2
        else:
            assert sum(mask.sum() for mask in masks) == (16 * 24 + 24 * 8) // 2
        if pattern == "2:4":
            assert all((mask.view(-1, 4).sum(1) == 2).all() for mask in masks)
        assert_outputs_close(compressor.pack()(x), expected)


@pytest.mark.parametrize(
    ("name", "build"), [*((name, models.gpt2) for name in CRITERIA), ("pst", models.Encoder)]
)
def test_a_run_resumes_exactly_then_packs_and_reloads(name, build, tmp_path):
    rules = models.scheduled_rules(criterion=CRITERIA[name])
    model, optimizer, _ = start_run(build, rules)
    train(model, optimizer, range(7))
    state, optimizer_state = through_pickle((model.state_dict(), optimizer.state_dict()))
    tsx.save(model, tmp_path / "m")
    expected = train(model, optimizer, range(7, 10))

    for form in ("state dict", "file"):
        start = build if form == "state dict" else lambda: tsx.load(build(), tmp_path / "m")
        model, optimizer, compressor = start_run(start, rules)
        if form == "state dict":
            model.load_state_dict(state)
        optimizer.load_state_dict(copy.deepcopy(optimizer_state))
        assert train(model, optimizer, range(7, 10)) == expected
    weights = {name: layer.effective_weight() for name, layer in training_layers(model).items()}
    twin = copy.deepcopy(model).eval()
    loaded = models.reloaded(compressor.pack(), build, tmp_path)
    assert all(torch.equal(loaded.get_submodule(name).weight, w) for name, w in weights.items())
    assert_outputs_close(logits(loaded), logits(twin))


def test_scores_join_the_group_of_their_weight_so_that_lr_schedulers_stay_valid():
    model = models.mlp()
    groups = [{"params": list(layer.named_parameters())} for layer in (model[0], model[2])]
    optimizer = torch.optim.SGD(groups, 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda t: 1, lambda t: 0.5**t])
    tsx.compress(model, [tsx.Prune("2", 0.5, criterion="movement")]).attach(optimizer)
    step(model, optimizer, torch.randn(5, 48))
    scheduler.step()
    assert scheduler.get_last_lr() == [0.1, 0.05] and model[2].pruning.scores.any()
    assert optimizer.param_groups[1]["param_names"] == ["weight", "bias", "2.pruning.scores"]


def test_scores_that_were_never_trained_are_pointed_out():
    layer = nn.Linear(12, 8)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    compressor = tsx.compress(layer, [tsx.Prune("", 0.5, criterion="movement")])
    step(layer, optimizer, torch.randn(5, 12))
    compressor.step()
    with pytest.warns(UserWarning, match="learned nothing in 1 steps"):
        compressor.finalize()


def test_diverged_scores_are_named_and_change_nothing():
    layer, compressor = one_layer("movement")
    layer.pruning.scores.data[0, 0] = torch.nan
    snapshot = Snapshot(layer)
    with pytest.raises(ValueError, match="criterion's scores holds NaN"):
        compressor.step()
    snapshot.assert_unchanged()


@every_criterion
def test_a_dense_checkpoint_makes_a_criterion_start_afresh(criterion):
    (layer, compressor), dense = one_layer(criterion), nn.Linear(12, 8)
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    compressor.attach(optimizer)
    step(layer, optimizer, torch.randn(5, 12))
    layer.load_state_dict(dense.state_dict())
    assert torch.equal(layer.effective_weight(), dense.weight * top_half(dense.weight.abs()))


def test_what_a_criterion_has_learned_is_not_dropped_for_another():
    layer = copy.deepcopy(one_layer("pst")[0])
    with pytest.raises(ValueError, match="would be lost"):
        tsx.compress(layer, [tsx.Prune("", 0.5)])
    with pytest.raises(ValueError, match=r"criterion='pst'"):
        one_layer(tsx.PST(scale=2))[0].load_state_dict(layer.state_dict())


@every_criterion
def test_autocast_and_half_precision_leave_the_state_sound(criterion):
    (layer, compressor), x = one_layer(criterion), torch.randn(5, 12)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    compressor.attach(optimizer)
    with torch.autocast("cpu", torch.bfloat16):
        step(layer, optimizer, x)
        under_autocast = layer.effective_weight()
    assert torch.equal(under_autocast, layer.effective_weight())
    step(layer.bfloat16(), optimizer, x.bfloat16())
    assert models.pruned_count(layer) == 48
    assert {buffer.dtype for buffer in layer.pruning.buffers()} <= {torch.bool, torch.float32}


def test_every_technique_compiles_once_and_follows_its_schedule():
    torch.compiler.reset()
    ramp, runs, counter = tsx.Schedule(1, 3), [], CompileCounterWithBackend("aot_eager")
    rules = [
        tsx.Prune("0", 0.5, criterion="movement", pattern=tsx.Rows(), schedule=ramp),
        tsx.Prune("0", 0.5, criterion=tsx.Magnitude(regrow=True), schedule=ramp),
        tsx.Prune("2", 0.5, criterion="pst", schedule=ramp),
        tsx.Quantize(nn.Linear, 4, group_size=8, rounding="stochastic", blend=2, schedule=ramp),
        tsx.QuantizeActivations("0", schedule=ramp),
        tsx.QuantizeActivations("2", static=True, schedule=ramp),
    ]
    for wrap in (lambda m: torch.compile(m, backend=counter, fullgraph=True), lambda m: m):
        torch.manual_seed(0)
        model, optimizer, _ = start_run(models.mlp, rules)
        wrapped = wrap(model)
        for x in torch.randn(6, 5, 48):
            step(wrapped, optimizer, x)
        runs.append(model.state_dict())
    assert counter.frame_count == 1
    assert_outputs_close(*runs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tsx.PST(rank=0), "PST: rank must be a positive"),
        (lambda: tsx.PST(scale="1"), "scale must be a number"),
        (lambda: tsx.SnipMomentum(momentum=1.5), "from 0 to 1"),
        (lambda: tsx.Magnitude(regrow=1), "True or False"),
    ],
)
def test_a_bad_option_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
