"""Reading DeepSpeed's configs, and what they select."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.compat import helpers
from tests.compat.helpers import MLP, activations, config, pruning, snip, start, weights
from tests.models import Snapshot, training_layers
from tests.numerics import assert_outputs_close
from torchsparse_ext.compat import deepspeed as ds
from torchsparse_ext.compat.deepspeed.config import read_layer_reduction


def test_defaults_are_filled_in():
    found = ds.get_compression_config({"train_batch_size": 8})
    assert list(found)[::6] == ["weight_quantization", "layer_reduction"]
    assert found["layer_reduction"] == {"enabled": False}
    assert found["head_pruning"] == {
        "shared_parameters": {"enabled": False, "method": "topk", "schedule_offset": 1000},
        "different_groups": {},
    }
    blend = found["weight_quantization"]["shared_parameters"]
    assert (blend["fp16_mixed_quantize"], blend["quantize_change_ratio"]) == (False, 0.001)


def test_groups_may_be_left_out_and_the_callers_dict_is_not_changed():
    given = config(
        snip(), {"row_pruning": {"shared_parameters": {"enabled": False}}}, weights("fc")
    )
    del given["compression_training"]["weight_quantization"]["different_groups"]["group"]["params"][
        "quantization_period"
    ]
    before = copy.deepcopy(given)
    found = ds.get_compression_config(given)
    assert given == before and found["sparse_pruning"]["different_groups"] == {}
    assert found["sparse_pruning"]["shared_parameters"]["schedule_offset_end"] == 1


@pytest.mark.parametrize("ratio", [1.5, -0.3, "0.5"])
def test_a_dense_ratio_out_of_range_is_refused(ratio):
    with pytest.raises(
        AssertionError, match=r"sparse_pruning\..*dense_ratio must be a number from 0"
    ):
        ds.get_compression_config(config(pruning("sparse", "fc", ratio, enabled=False)))


def test_a_star_selects_everything_and_a_bare_string_is_one_pattern():
    everything, default, one = MLP(), MLP(), MLP()
    without_modules = pruning("sparse", None)
    del without_modules["sparse_pruning"]["different_groups"]["group"]["modules"]
    ds.init_compression(everything, config(pruning("sparse", ["*"])))
    ds.init_compression(default, config(without_modules))
    ds.init_compression(one, config(pruning("sparse", "fc2")))
    assert [len(training_layers(model)) for model in (everything, default, one)] == [3, 3, 1]


def test_a_pattern_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="'c_fc' matches no module; call convert_conv1d_to_linear"):
        ds.init_compression(models.gpt2(), config(pruning("sparse", ["c_fc"])))


@pytest.mark.parametrize(
    "key",
    [
        "compression_training",
        "weight_quantization",
        "shared_parameters",
        "quantize_groups",
        "modules",
        "quantization_period",
        "quantize_change_ratio",
        "teacher_layer",
    ],
)
def test_a_misspelt_key_gets_a_warning_that_names_it(key):
    blend, reduction = {"quantize_change_ratio": 0.1}, {"layer_reduction": {"teacher_layer": [0]}}
    text = json.dumps(
        config(weights("fc", quantize_groups=2, fp16_mixed_quantize=blend), reduction)
    )
    with pytest.warns(UserWarning, match=f"'{key[:-1]}' is ignored; did you mean '{key}'"):
        ds.get_compression_config(json.loads(text.replace(f'"{key}"', f'"{key[:-1]}"')))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(tmp_path, encoding):
    given = config(pruning("row", "fc1"))
    (tmp_path / "c.json").write_text(json.dumps(given, indent=1), encoding, newline="\r\n")
    assert ds.get_compression_config(tmp_path / "c.json") == ds.get_compression_config(given)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "a": 2}', "c.json: the key 'a' is given twice"),
        ('{\n"a": BATCH}', "c.json: it is not JSON at line 2.*BATCH.*template"),
        ("[]", "one JSON object"),
        (None, "path of a JSON file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "c.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        ds.init_compression(MLP(), str(tmp_path / "c.json"))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (pruning("sparse", "fc", method="l2"), "method must be l1 or topk or snip_momentum"),
        (pruning("sparse", ["conv", "1"]), "conv1: sparse_pruning selects it twice"),
        (pruning("sparse", "("), "not a regular expression"),
        (pruning("sparse", "a{99999999999}"), "not a regular expression"),
        (pruning("sparse", "(" * 2000 + ")" * 2000), "not a regular expression"),
        (pruning("head", "fc"), "num_heads is missing"),
        (pruning("head", "fc", num_heads=3), "fc: its 4 inputs do not divide into 3"),
        (pruning("channel", "conv1", related=[["conv2"]]), "conv1: bn1 depends on it too"),
        (pruning("channel", "conv", related=[["bn1"]]), "matches 1 modules for 2"),
        (helpers.technique("row_pruning", "fc", {}), "dense_ratio is missing"),
        (activations("fc", 6), "fc: .*4 or 8 bits, found 6"),
        (activations("fc", schedule_offset=-1), "schedule_offset must be a whole number"),
        (weights("conv1", 2), "conv1: .*4 bits or more"),
        (weights("fc", 2, quantization_type="asymmetric"), "need symmetric quantization"),
        (weights("fc", 8, start_bits=4), r"start_bits \(4\) is below"),
        (snip(block_pattern="2:4", dense_ratio=0.2), "removes at most 0.5"),
        (snip(block_pattern="wide"), "unknown block_pattern"),
        (snip(block_pattern=4), "block_pattern must be a string"),
        (snip(schedule_offset=5, schedule_offset_end=4), "comes before"),
        ({"layer_reduction": {"enabled": True}}, "needs a teacher_model"),
    ],
)
def test_a_wrong_config_is_named_and_leaves_the_model_untouched(wrong, message):
    snapshot = Snapshot(helpers.ConvNet())
    with pytest.raises(ValueError, match=message):
        ds.init_compression(snapshot.model, config(weights("fc"), wrong))
    snapshot.assert_unchanged()


def test_a_config_becomes_a_recipe_with_the_same_targets_and_offsets(tmp_path):
    reduction = {"enabled": True, "module_name_prefix": "layers", "teacher_layer": [1]}
    given = config(
        {"layer_reduction": reduction},
        weights(
            ["embed", "query"],
            4,
            start_bits=6,
            period=2,
            fp16_mixed_quantize={"enabled": True, "quantize_change_ratio": 0.5},
        ),
        activations("up", range_calibration="static", quantization_type="asymmetric"),
        pruning("sparse", "down", 0.25, schedule_offset=2),
        pruning("row", "up", 0.5, [["down"]], method="topk"),
        pruning("head", "proj", 0.75, [["query", "key", "value"]], num_heads=4, method="l1"),
    )
    (tmp_path / "recipe.json").write_text(json.dumps(ds.to_recipe(given)))
    model, x, seen = helpers.Attention(), torch.randint(11, (2, 3)), []
    compressor = tsx.compress(model, tmp_path / "recipe.json")
    optimizer, block = torch.optim.SGD(model.parameters(), 0.01), model.layers[0]
    for _ in range(6):
        seen.append((block.query.current_bits, block.down.pruning.sparsity))
        helpers.train(model, optimizer, compressor, [x])
    assert [seen[step] for step in (0, 2, 4)] == [(6, 0), (5, 0.75), (4, 0.75)]
    expected = model.eval()(x)
    assert_outputs_close(compressor.pack()(x), expected)
    assert (len(model.layers), block.up.out_features, block.key.out_features) == (1, 6, 6)
    assert block.up.activation_quantizer.range and not block.up.activation_quantizer.grid.symmetric


@pytest.mark.parametrize(("pattern", "ours"), [("4x1", "4x1"), ("1:4", "3:4")])
def test_snip_momentum_becomes_a_global_rule(pattern, ours):
    shared = {"block_pattern": pattern, "dense_ratio": 0.75, "excluded_modules": ["head"]}
    model = helpers.Attention()
    compressor = tsx.compress(model, ds.to_recipe(config(snip(schedule_offset_end=3, **shared))))
    helpers.train(
        model, torch.optim.SGD(model.parameters()), compressor, torch.randint(11, (3, 2, 3))
    )
    rows = [row for row in tsx.report(model).layers if row.state == "training"]
    assert len(rows) == 12 and {row.pattern for row in rows} == {ours}
    assert sum(row.sparsity * row.weights for row in rows) == pytest.approx(224)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "enables no compression"),
        (config(weights("fc", 16)), "from 1 to 8"),
        (config(weights("fc", 8, start_bits=4)), "start_bits must be from"),
        (config(weights("fc", 8, start_bits=800)), "start_bits must be from"),
    ],
)
def test_what_has_no_recipe_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        ds.to_recipe(given)


@pytest.mark.parametrize(
    "wrong",
    [
        {"teacher_layer": 1},
        {"teacher_layer": "10"},
        {"module_name_prefix": ["layers"]},
        {"other_module_name": [0]},
    ],
    ids=str,
)
def test_a_layer_reduction_of_the_wrong_type_is_named(wrong):
    reduction = {"enabled": True, "module_name_prefix": "layers", "teacher_layer": [1, 0]}
    given, message = config({"layer_reduction": reduction | wrong}), f"{min(wrong)} must be"
    with pytest.raises(ValueError, match=message):
        ds.init_compression(helpers.Attention(), given, helpers.Attention())
    with pytest.raises(ValueError, match=message):
        ds.to_recipe(given)


def test_a_wrapper_is_looked_through():
    wrapped = nn.DataParallel(MLP())
    start(wrapped, config(pruning("sparse", "^fc1$")))
    assert wrapped.module.fc1.sparse_pruning_enabled
    assert ds.redundancy_clean(wrapped, config(pruning("sparse", "^fc1$"))) is wrapped


@pytest.mark.parametrize("layers", [(0, 2), range(0, 4, 2), np.arange(0, 4, 2)])
def test_teacher_layers_come_in_any_sequence(layers):
    reduction = {"module_name_prefix": "layers", "teacher_layer": layers}
    assert read_layer_reduction(reduction) == ("layers", [0, 2], [])
