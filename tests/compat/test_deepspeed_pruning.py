"""DeepSpeed's pruning, wrapping, resuming and cleaning, where the original goes wrong."""

import copy

import pytest
import torch
from safetensors.torch import save
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.compat import helpers
from tests.compat.helpers import (
    MLP,
    ConvNet,
    activations,
    config,
    pruning,
    snip,
    start,
    train,
    weights,
)
from tests.model.test_resume import through_pickle
from tests.models import Snapshot, logits, training_layers
from tests.nn.test_subclasses import Doubling
from tests.numerics import assert_identical, assert_outputs_close
from torchsparse_ext.compat import deepspeed as ds
from torchsparse_ext.compat import modelscope as ms
from torchsparse_ext.compat.deepspeed.config import complete_options

IMAGES = torch.randn(2, 2, 4, 4, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("end", [{}, {"schedule_offset_end": 3}])
def test_sparse_pruning_is_on_from_its_offset_for_good_whatever_the_end(end):
    model = MLP()
    scheduler = start(model, config(pruning("sparse", "fc1", schedule_offset=2, **end)))
    scheduler.step()
    assert not model.fc1.sparse_pruning_enabled
    scheduler.training_steps = 50
    scheduler.step()
    assert model.fc1.sparse_pruning_enabled and model.fc1.mask.sum() == 64


@pytest.mark.parametrize("rewritten", [False, True])
def test_snip_momentum_ends_exactly_on_target_and_runs_share_nothing(rewritten):
    for pattern, dense_ratio in [("4x1", 0.25), ("2:4", 0.5), ("1xchannel", 0.75)]:
        model, options = MLP(), {"block_pattern": pattern, "dense_ratio": dense_ratio}
        given = config(snip(schedule_offset_end=7, **options))
        scheduler, optimizer = start(model, given), torch.optim.AdamW(model.parameters())
        if rewritten:
            optimizer.pruners = model.pruners
            ds.rewrite_optimizer_step(ds.rewrite_optimizer_step(optimizer))
        train(model, optimizer, scheduler, torch.randn(9, 4, 8))
        assert model.pruners[0].global_step == 9
        ds.redundancy_clean(model, given)
        kept = torch.cat([(layer.weight != 0).flatten() for layer in model.children()])
        if pattern == "1xchannel":
            assert sum(layer.weight.all(1).sum() for layer in model.children()) == 24
        else:
            assert kept.sum() == dense_ratio * 368
        assert pattern != "2:4" or (kept.view(-1, 4).sum(1) == 2).all()
        train(model, optimizer, scheduler, torch.randn(1, 4, 8))
        assert list(model.state_dict()) == list(MLP().state_dict()) and not model._forward_pre_hooks


def test_snip_momentum_gives_the_same_masks_however_it_is_driven():
    first, batches = MLP(), torch.randn(6, 4, 8)
    second = copy.deepcopy(first)
    for model in (first, second):
        scheduler = start(model, config(snip(schedule_offset_end=4, dense_ratio=0.5)))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        if model is first:
            optimizer.pruners = model.pruners
            ds.rewrite_optimizer_step(optimizer)
        train(model, optimizer, scheduler, batches)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_snip_momentum_is_counted_saved_and_loaded_after_type(tmp_path):
    first, second = (ds.init_compression(MLP(), config(snip())) for _ in range(2))
    for _ in range(259):
        first.pruners[0].on_after_optimizer_step()
    tsx.save(first.type(torch.bfloat16), tmp_path / "m")
    tsx.load(second.type(torch.bfloat16), tmp_path / "m")
    for model in (first, second):
        model.type(torch.bfloat16).pruners[0].on_after_optimizer_step()
        assert model.pruners[0].global_step == 260


def test_snip_momentum_stops_a_layer_at_98_percent_and_leaves_odd_shapes_dense():
    model = MLP((20, 20, 20, 3))
    with pytest.warns(UserWarning, match=r"leaves fc3 dense: \[3, 20\] does not divide into 4x1"):
        ds.init_compression(model, config(snip(dense_ratio=0.25)))
    (pruner,) = model.pruners
    model.fc1.weight.grad, model.fc2.weight.grad = torch.zeros(20, 20), torch.ones(20, 20)
    pruner.on_before_optimizer_step()
    pruner.on_after_optimizer_step()
    model(torch.randn(20))
    assert [int(mask.sum()) // 4 for mask in pruner.masks.values()] == [2, 48]


EVERYTHING = config(
    weights(
        "fc",
        4,
        start_bits=8,
        period=2,
        rounding="stochastic",
        fp16_mixed_quantize={"enabled": True, "quantize_change_ratio": 0.2},
    ),
    activations("fc2", range_calibration="static", schedule_offset=2),
    pruning("sparse", "fc2", schedule_offset=1),
    pruning("row", "fc1", related=[["fc2"]], method="topk", schedule_offset=3),
    pruning("head", "fc3", num_heads=4, schedule_offset=6),
)


@pytest.mark.parametrize(
    "given", [EVERYTHING, config(snip(schedule_offset_end=7, dense_ratio=0.3))]
)
@pytest.mark.parametrize("form", ["state dict", "file"])
def test_a_resumed_run_goes_on_where_it_stopped(given, form, tmp_path):
    def begin():
        model = MLP()
        return model, start(model, given), torch.optim.Adam(model.parameters(), 0.01)

    (model, scheduler, optimizer), batches = begin(), torch.randn(9, 4, 8)
    train(model, optimizer, scheduler, batches[:4])
    state, optimizer_state = through_pickle((model.state_dict(), optimizer.state_dict()))
    tsx.save(model, tmp_path / "m")
    expected = train(model, optimizer, scheduler, batches[4:])

    model, scheduler, optimizer = begin()
    model.load_state_dict(state) if form == "state dict" else tsx.load(model, tmp_path / "m")
    optimizer.load_state_dict(optimizer_state)
    assert scheduler.state_dict() == {"training_steps": 4}
    assert train(model, optimizer, scheduler, batches[4:]) == expected
    with pytest.raises(ValueError, match="init_compression; call that on this model first"):
        tsx.load(MLP(), tmp_path / "m")


def test_a_state_dict_has_deepspeeds_keys_and_one_without_our_count_loads():
    source, model = MLP(), MLP()
    start(source, EVERYTHING), start(model, EVERYTHING)
    state = {k: v for k, v in source.state_dict().items() if not k.startswith("compression_")}
    assert {key: list(state[key].shape) for key in state.keys() - MLP().state_dict().keys()} == {
        "fc1.row_mask_scores": [16, 1],
        "fc2.sparse_pruning_mask": [12, 16],
        "fc2.activation_quantizer.x_min_max": [2],
        "fc3.head_pruning_scores": [1, 4],
    }
    state["fc2.weight"] = torch.randn(12, 16)
    model.load_state_dict(state)
    assert_identical(model.fc2.sparse_pruning_mask, source.fc2.sparse_pruning_mask)


def test_wrapping_keeps_parameters_ties_hooks_mode_and_statistics():
    model, calls = ConvNet(), []
    model(IMAGES)
    model.twin = nn.Linear(4, 4)
    model.twin.weight = model.fc.weight
    model.conv2.weight.requires_grad = False
    model.eval().conv1.register_forward_hook(lambda *_: calls.append(1))
    parameters, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
    before = model.conv1.weight.clone()
    train(model, optimizer, start(model, config(pruning("sparse", "conv|fc"))), [IMAGES])
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.twin.weight is model.fc.weight and not model.conv2.weight.requires_grad
    assert calls == [1] and not model.conv1.training and model.bn1.num_batches_tracked == 1
    assert not torch.equal(model.conv1.weight, before)


def test_unselected_modules_are_left_alone_and_selected_ones_keep_their_meaning():
    conv = nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect")
    norm = nn.BatchNorm2d(4, affine=False, track_running_stats=False)
    model = nn.Sequential(conv, norm, Doubling(4, 4), nn.Linear(4, 4))
    expected = model(IMAGES)
    start(model, config(pruning("sparse", "0", dense_ratio=1)))
    assert_identical(model(IMAGES), expected)
    assert [type(module) for module in model[1:]] == [nn.BatchNorm2d, Doubling, nn.Linear]
    bare = nn.Linear(4, 4)
    start(bare, config(pruning("sparse", "*")))
    assert isinstance(bare, ds.LinearLayer_Compress) and bare.mask.sum() == 8


def test_shrinking_updates_every_size_and_leaves_tensors_that_can_be_saved():
    related = [["self.query", "self.key", "self.value"]]
    bert, given = (
        models.bert().eval(),
        config(pruning("head", "attention.output", 0.5, related, num_heads=2)),
    )
    start(bert, given)
    expected, attention = logits(bert), bert.bert.encoder.layer[0].attention
    assert_outputs_close(logits(ds.redundancy_clean(bert, given)), expected)
    assert (attention.self.num_attention_heads, attention.self.all_head_size) == (1, 16)
    assert attention.self.key.out_features == attention.output.dense.in_features == 16
    assert save(attention.state_dict())

    given = config(pruning("channel", "conv1", related=[["bn1", "conv2"]]))
    net = ds.redundancy_clean(ds.init_compression(ConvNet(), given), given)
    assert net.conv1.out_channels == net.bn1.num_features == net.conv2.in_channels == 4


def test_gpt2s_fused_projection_loses_its_heads():
    model = models.gpt2().eval()
    dense, given = (
        logits(model),
        config(pruning("head", "attn.c_proj", 0.5, [["c_attn"]], num_heads=2)),
    )
    assert ds.convert_conv1d_to_linear(model, type(model.transformer.h[0].mlp.c_fc)) is model
    assert type(model.transformer.h[0].mlp.c_fc) is nn.Linear
    assert_outputs_close(logits(model), dense)
    start(model, given)
    expected = logits(model)
    assert_outputs_close(logits(ds.redundancy_clean(model, given)), expected)
    assert model.transformer.h[0].attn.c_attn.weight.shape == (48, 32)


def test_each_pattern_of_a_group_cuts_its_related_modules_with_its_own_mask():
    model, x = MLP((8, 12, 12, 4)), torch.randn(3, 8)
    given = config(pruning("row", ["fc1", "fc2"], related=[["fc2"], ["fc3"]]))
    start(model, given)
    expected = model(x)
    assert not torch.equal(model.fc1.row_pruning_mask, model.fc2.row_pruning_mask)
    assert_outputs_close(ds.redundancy_clean(model, given)(x), expected)
    assert model.fc2.weight.shape == (6, 6)


def test_a_masked_channel_passes_on_no_batchnorm_shift_so_cleaning_changes_no_output():
    model = models.with_trained_norms(ConvNet()).eval()
    given = config(pruning("channel", "conv1", related=[["bn1", "conv2"]]))
    start(model, given)
    expected = model(IMAGES)
    assert_outputs_close(ds.redundancy_clean(model, given)(IMAGES), expected)


@pytest.mark.parametrize(
    ("build", "x", "given"),
    [
        (MLP, torch.ones(2, 8), pruning("row", "fc1", related=[["fc2"]], method="topk")),
        (ConvNet, IMAGES, pruning("channel", "conv1", related=[["bn1", "conv2"]])),
    ],
)
def test_cleaning_again_or_stepping_afterwards_is_harmless(build, x, given):
    model = build().eval()
    scheduler = start(model, config(given))
    scheduler.step()
    snapshot = Snapshot(ds.redundancy_clean(model, config(given)))
    expected = model(x)
    scheduler.step()
    ds.compression_scheduler(model, config(given)).step()
    assert_identical(ds.redundancy_clean(model, config(given))(x), expected)
    snapshot.assert_unchanged()
    assert scheduler.training_steps == 2


def test_masks_do_not_depend_on_memory_layout():
    scores = torch.randn(6, 10).T
    assert_identical(ds.TopKBinarizer.apply(scores, 0.5, False), (scores > scores.median()).float())
    assert_identical(ms.SparseBinarizer.apply(scores, 0.5), (scores > scores.median()).float())
    model, given = ConvNet().eval(), config(pruning("sparse", "conv"))
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    start(model, given), start(twin, given)
    assert_identical(twin.conv2.sparse_pruning_mask, model.conv2.sparse_pruning_mask)
    assert_outputs_close(twin(IMAGES), ds.redundancy_clean(twin, given)(IMAGES))


def test_channel_l1_ranks_filters_by_their_sum_of_magnitudes():
    model = ConvNet()
    start(model, config(pruning("channel", "conv1")))
    sums = model.conv1.weight.abs().sum((1, 2, 3), keepdim=True)
    assert_identical(model.conv1.channel_pruning_mask, (sums > sums.median()).float())


def test_head_l1_ranks_heads_by_their_sum_of_magnitudes():
    model = MLP()
    start(model, config(pruning("head", "fc2", method="l1", num_heads=4)))
    sums = model.fc2.weight.abs().view(12, 4, 4).sum((0, 2))[None]
    assert_identical(model.fc2.head_pruning_mask, (sums > sums.median()).float())


def test_a_layer_that_a_technique_does_not_fit_is_skipped_with_the_reason():
    model = ConvNet()
    with pytest.warns(UserWarning, match=r"skips bn1 \(and 1 more\): .*not apply to a BatchNorm2d"):
        start(model, config(pruning("sparse", ".*")))
    assert list(training_layers(model)) == ["conv1", "conv2", "fc"]


def test_a_scheduler_runs_when_every_selected_layer_was_skipped():
    given = config(pruning("sparse", "fc1"))
    with pytest.warns(UserWarning, match="skips fc1: its weight is float64"):
        start(MLP().double(), given).step()
    with pytest.raises(ValueError, match="call init_compression first"):
        ds.compression_scheduler(MLP(), given)


def test_the_schedulers_quantization_flag_stays_on_after_cleaning():
    model, given = MLP(), config(helpers.weights("fc1", schedule_offset=1))
    scheduler = start(model, given)
    assert not scheduler.weight_quantization_enabled
    scheduler.step()
    ds.redundancy_clean(model, given)
    assert scheduler.weight_quantization_enabled


def test_selecting_the_output_projection_of_torchs_attention_takes_effect():
    ours, x = nn.MultiheadAttention(8, 2), torch.randn(3, 8)
    theirs = copy.deepcopy(ours)
    start(ours, config(pruning("sparse", "out_proj")))
    theirs.out_proj.weight.data *= ours.out_proj.sparse_pruning_mask
    assert_outputs_close(ours(x, x, x), theirs(x, x, x))


def test_counts_are_made_in_floating_point_as_the_originals_make_them():
    layer = nn.Linear(10, 10)
    start(layer, config(pruning("sparse", "*", 0.07)))
    pst = ms.SparseLinear(nn.Linear(10, 10))
    pst.cur_sparsity = 0.29
    assert layer.mask.sum() == 8 and (pst.effective_weight() == 0).sum() == 28


@pytest.mark.parametrize("late", [False, True])
def test_l1_ranks_the_weights_at_init_unless_asked_to_at_the_offset(late):
    layer = nn.Linear(4, 4)
    first = layer.weight.abs()
    scheduler = start(layer, config(pruning("sparse", "*", schedule_offset=1, rank_at_offset=late)))
    second = nn.init.normal_(layer.weight).abs()
    for _ in range(2):
        scheduler.step()
        nn.init.normal_(layer.weight)
    ranked = second if late else first
    assert torch.equal(layer.mask, ranked > ranked.median())


def test_topk_follows_its_scores_in_every_call_and_survives_two_calls_before_a_backward():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    start(layer, config(pruning("sparse", "*", method="topk")))
    layer.sparse_mask_scores.data = torch.arange(16.0).view(4, 4)
    layer(layer(x)).sum().backward()
    assert layer.mask.flatten().tolist() == [False] * 8 + [True] * 8
    layer.sparse_mask_scores.data *= -1
    assert not tsx.pack(layer).weight[2:].any() and "sparse_mask_scores" not in layer.state_dict()


def test_a_learned_threshold_gets_the_gradient_of_the_kept_scores():
    scores, threshold = torch.arange(4.0), torch.zeros(1, requires_grad=True)
    (ds.TopKBinarizer.apply(scores, threshold, True) * scores).sum().backward()
    assert threshold.grad.tolist() == [5]


def test_layer_reduction_copies_buffers_and_checks_the_depth():
    def stack(depth):
        return nn.ModuleDict({"blocks": nn.Sequential(*(ConvNet() for _ in range(depth)))})

    teacher = models.with_trained_norms(stack(3))
    reduction = {"enabled": True, "module_name_prefix": "blocks", "teacher_layer": [2, 0]}
    given = config({"layer_reduction": reduction})
    ds.student_initialization(student := stack(2), teacher, given)
    assert_outputs_close(student.blocks[0].state_dict(), teacher.blocks[2].state_dict())
    for snapshot, wrong, message in [
        (Snapshot(stack(3)), {}, "lists 2 layers, and the student's blocks has 3"),
        (Snapshot(stack(2)), weights("conv", 1), "4 bits or more"),
        (
            Snapshot(stack(2)),
            {"layer_reduction": reduction | {"teacher_layer": [0, 5]}},
            "no module blocks.5",
        ),
    ]:
        with pytest.raises(AssertionError, match=message):
            ds.init_compression(
                snapshot.model, config({"layer_reduction": reduction}, wrong), teacher
            )
        snapshot.assert_unchanged()


def test_the_helpers_do_the_whole_job_a_module_at_a_time():
    whole, x = helpers.Attention(depth=1), torch.randint(11, (2, 3))
    model, names = copy.deepcopy(whole), [f"layers.0.{name}" for name in ("query", "key", "value")]
    given = config(
        weights("up|value"),
        pruning("row", "up", related=[["down"]]),
        pruning("head", "proj", related=[names], num_heads=4, method="l1"),
    )
    ds.redundancy_clean(ds.init_compression(whole, given), given)
    parsed = ds.get_compression_config(given)
    rounding, rows, heads = (
        {
            name: parsed[name]["different_groups"]["group"]["params"]
            | parsed[name]["shared_parameters"]
        }
        for name in given["compression_training"]
    )
    entries = [[[["layers.0.up", names[2]]], [], rounding], [[["layers.0.up"]], [], rows]]
    assert ds.compression_preparation(model, entries, None) is model
    ds.module_replacement(model, "layers.0.proj", heads)
    ds.module_replacement(model, "head")
    assert isinstance(ds.recursive_getattr(model, "head"), ds.LinearLayer_Compress)
    assert ds.fix_compression(model, "layers.0.up", rounding) is None
    for technique, name, related in [(rows, "up", ["layers.0.down"]), (heads, "proj", names)]:
        mask = ds.fix_compression(model, f"layers.0.{name}", technique, dim_reduction=True)
        assert mask.dtype == torch.bool
        for other in related:
            ds.fix_compression(model, other, technique, mask=mask, dim_reduction=True)
    assert_identical(model(x), whole(x))
    assert_outputs_close(tsx.pack(model)(x), whole(x))


def test_parameters_given_by_hand_get_their_defaults():
    model, given = MLP(), config(pruning("sparse", "fc1", 0.25))
    ds.module_replacement(model, "fc1", {"sparse_pruning": {"enabled": True, "dense_ratio": 0.25}})
    ds.compression_scheduler(model, given["compression_training"]).step(step_zero_check=True)
    assert model.fc1.mask.float().mean() == 0.25


def test_a_blend_given_by_hand_may_be_nested_as_in_a_config():
    options = {"enabled": True, "start_bits": 8, "target_bits": 4}
    nested = {"fp16_mixed_quantize": {"enabled": False, "quantize_change_ratio": 0.5}}
    flat = {"fp16_mixed_quantize": False, "quantize_change_ratio": 0.5}
    assert complete_options("weight_quantization", options | nested) == complete_options(
        "weight_quantization", options | flat
    )


def test_the_scheduler_ignores_a_technique_beside_the_block():
    model, given = MLP(), config(pruning("sparse", "fc1", 0.25)) | {"weight_quantization": {}}
    ds.compression_scheduler(ds.init_compression(model, given), given).step(step_zero_check=True)
    assert model.fc1.mask.float().mean() == 0.25


def test_the_helpers_name_what_is_wrong():
    with pytest.raises(ValueError, match="row_pruning: enabled is missing"):
        ds.fix_compression(MLP(), "fc1", {"row_pruning": {}})
    for options, why in [
        ({"dense_ratio": 0.5}, "enabled is missing"),
        ({"enabled": True}, "dense_ratio is missing"),
        ({"enabled": True, "dense_ratio": 0.5}, "num_heads is missing"),
        ({"enabled": True, "dense_ratio": 50, "num_heads": 2}, "dense_ratio must be a number"),
        ({"enabled": False, "method": "L1"}, "method must be topk or l1"),
    ]:
        with pytest.raises(ValueError, match=f"head_pruning: {why}"):
            ds.module_replacement(MLP(), "fc1", {"head_pruning": options})
    with pytest.raises(NotImplementedError, match="no technique 'folding'"):
        ds.module_replacement(MLP(), "fc1", {"folding": {"enabled": True}})
    with pytest.raises(AttributeError, match="fc9"):
        ds.recursive_setattr(MLP(), "fc9.inner", nn.ReLU())
    with pytest.raises(ValueError, match="call init_compression first"):
        ds.compression_scheduler(MLP(), ds.get_compression_config(EVERYTHING))
    with pytest.raises(ValueError, match="fc1: it is already prepared"):
        ds.init_compression(ds.init_compression(MLP(), EVERYTHING), EVERYTHING)


def test_pruners_can_be_made_from_neural_compressors_settings():
    model, settings = (
        MLP(),
        {"target_sparsity": 0.5, "pattern": "1x1", "start_step": 1, "end_step": 1},
    )
    optimizer = ds.rewrite_optimizer_step(torch.optim.SGD(model.parameters()))
    model.pruners = optimizer.pruners = ds.generate_pruners(settings, model)
    handle = ds.register_on_step_begin(model)
    for x in torch.randn(2, 4, 8):
        model(x).sum().backward()
        optimizer.step()
    handle.remove()
    assert sum((layer.weight == 0).sum() for layer in model.children()) == 184
