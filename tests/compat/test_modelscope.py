"""ModelScope's hooks in a plain loop, where the original goes wrong."""

import copy
import sys

import pytest
import torch
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.compat.helpers import MLP, Trainer
from tests.model.test_resume import through_pickle
from tests.models import Snapshot
from tests.numerics import assert_identical, assert_outputs_close
from torchsparse_ext.compat import modelscope as ms

BATCHES = torch.randn(10, 4, 8, generator=torch.Generator().manual_seed(0))


def pst_trainer(model, folder, **config):
    hook = ms.SparsityHook("pst", {"final_sparsity": 0.5, "weight_rank": 2} | config)
    return Trainer(model, [ms.OptimizerHook(), hook], len(BATCHES), folder, lr=0.01)


def test_a_resumed_run_goes_on_at_its_sparsity(tmp_path):
    first, second = (pst_trainer(MLP(), tmp_path) for _ in range(2))
    first.call("before_run"), second.call("before_run")
    for x in BATCHES[:4]:
        first.iterate(x)
    state, hook_state = through_pickle((first.model.state_dict(), first.hooks[0].state_dict()))
    second.model.load_state_dict(state)
    second.hooks[0].load_state_dict(hook_state)
    assert second.model.fc1.cur_sparsity == first.model.fc1.cur_sparsity > 0
    for x in BATCHES[4:]:
        assert_identical(second.iterate(x), first.iterate(x))


def test_the_layer_has_modelscopes_keys_and_packs():
    model = MLP()
    ms.convert_sparse_network(model, "pst", 2, 1, 2, 1, 1)
    ms.update_network_sparsity(model, 0.75)
    keys = {"weight", "module.bias", "weight_U", "weight_V", *(f"mask_scores_{x}" for x in "ABRC")}
    assert model.fc1.state_dict().keys() == keys | {"cur_sparsity"}
    nn.init.normal_(model.fc1.weight_V)
    expected = copy.deepcopy(model)(BATCHES)
    assert_outputs_close(tsx.pack(model)(BATCHES), expected)
    assert tsx.report(model)["fc1"].sparsity == 0.75 and "fc1.bias" in model.state_dict()


def test_a_parameter_that_only_equals_a_wrapped_weight_keeps_training(tmp_path):
    model = MLP()
    model.twin = nn.Parameter(model.fc1.weight.detach().clone())
    trainer = pst_trainer(model, tmp_path)
    trainer.call("before_run")
    trained = {id(parameter) for parameter in trainer.optimizer.param_groups[0]["params"]}
    assert id(model.twin) in trained and id(model.fc1.weight) not in trained


def test_a_tied_embedding_keeps_training_and_stays_tied(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9, bias=False))
    model[2].weight, before = model[0].weight, model[0].weight.clone()
    with pytest.warns(UserWarning, match="2 stays dense and trainable: its weight is shared by 0"):
        pst_trainer(model, tmp_path).run(torch.randint(9, (10, 4)))
    assert model[2].weight is model[0].weight and not torch.equal(model[0].weight, before)
    assert (model[1].weight == 0).sum() == 32


def test_the_run_ends_with_the_same_layers_parameters_and_flags(tmp_path):
    model = MLP()
    model.fc3.bias.requires_grad = False
    before, trainer = [*model.modules(), *model.parameters()], pst_trainer(model, tmp_path)
    trainer.run(BATCHES)
    assert all(a is b for a, b in zip([*model.modules(), *model.parameters()], before, strict=True))
    assert [p.requires_grad for p in model.parameters()] == [True] * 5 + [False]
    assert set(map(id, trainer.optimizer.param_groups[0]["params"])) == set(map(id, before[4:]))
    assert torch.load(tmp_path / "compress_model.pth").keys() == {"meta", "optimizer", "state_dict"}


def test_a_learning_rate_scheduler_stays_valid_and_the_model_can_be_copied(tmp_path):
    trainer = pst_trainer(MLP(), tmp_path)
    scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: 0.5**step)
    trainer.call("before_run")
    trainer.iterate(BATCHES[0])
    scheduler.step()
    twin, expected = copy.deepcopy(trainer.model), trainer.model(BATCHES)
    trainer.iterate(BATCHES[1])
    assert scheduler.get_last_lr() == [0.005] and torch.equal(twin(BATCHES), expected)


def test_compress_module_may_name_a_linear_itself(tmp_path):
    model = MLP()
    pst_trainer(model, tmp_path, compress_module=["fc2"]).run(BATCHES)
    assert [int((layer.weight == 0).sum()) for layer in model.children()] == [0, 96, 0]


def test_a_null_compress_module_is_the_whole_model(tmp_path):
    pst_trainer(model := MLP(), tmp_path, compress_module=None).call("before_run")
    assert all(isinstance(layer, ms.SparseLinear) for layer in model.children())


def test_a_wrong_name_method_or_second_start_gets_a_clear_error(tmp_path):
    snapshot = Snapshot(MLP())
    with pytest.raises(ValueError, match="compress_module names 'fc9'"):
        pst_trainer(snapshot.model, tmp_path, compress_module=["fc1", "fc9"]).call("before_run")
    with pytest.raises(ValueError, match="rank must be a positive"):
        pst_trainer(snapshot.model, tmp_path, mask_rank=0).call("before_run")
    snapshot.assert_unchanged()
    with pytest.raises(ValueError, match="must be 'pst', found 'l1'"):
        ms.SparsityHook("l1")
    with pytest.warns(
        UserWarning, match="'final_sparsty' is ignored; did you mean 'final_sparsity'"
    ):
        trainer = pst_trainer(MLP(), tmp_path, final_sparsty=0.9)
    trainer.call("before_run")
    with pytest.raises(ValueError, match="fc1: it is already a SparseLinear"):
        trainer.call("before_run")


def test_the_ramp_is_modelscopes_to_the_last_bit_so_that_counts_agree():
    found = [ms.schedule_sparsity_ratio(step, 20, 2, 0.1, 0.3, 0.1, 0.9) for step in range(3, 15)]
    assert found == [0.9 + (0.1 - 0.9) * (1 - u // 2 * 2 / 12) ** 3 for u in range(1, 13)]
    assert (ms.SparseBinarizer.apply(torch.randn(120), found[0]) == 0).sum() == 11
    with pytest.raises(ValueError, match="frequency must be above zero"):
        ms.schedule_sparsity_ratio(3, 20, 0, 0.1, 0.3, 0.1, 0.9)


def test_a_schedule_that_stops_short_is_merged_at_its_final_sparsity(tmp_path):
    trainer = pst_trainer(MLP(), tmp_path, frequency=5, final_warmup=0, final_sparsity=0.75)
    trainer.call("before_run")
    for x in BATCHES:
        trainer.iterate(x)
    assert trainer.model.fc1.cur_sparsity == pytest.approx(0.75 * (1 - (4 / 9) ** 3))
    trainer.call("after_run")
    assert (trainer.model.fc1.weight == 0).sum() == 96


def test_losses_that_share_a_graph_are_summed_once_and_logged_undivided(tmp_path):
    model = MLP()
    trainer = Trainer(model, [ms.OptimizerHook(2, loss_keys=("a", "b"))], 1, tmp_path)
    trainer.call("before_run")
    output = model(BATCHES[0])
    trainer.train_outputs = {"a": output.sum(), "b": 3 * output.sum()}
    trainer.call("after_train_iter")
    assert trainer.train_outputs["a"] == output.sum() and trainer.cumulative_iters == 2
    assert model.fc3.bias.grad.tolist() == [8] * 4
    with pytest.warns(UserWarning, match="last 1 iterations were not applied"):
        trainer.call("after_run")
    trainer.train_outputs = {"loss": output.sum()}
    with pytest.raises(KeyError, match="loss_keys names 'a'"):
        trainer.call("after_train_iter")


def test_hooks_of_equal_priority_run_in_the_order_of_registration():
    hooks = [
        type("Hook", (ms.Hook,), {"PRIORITY": p})() for p in (50, "low", "normal", ms.Priority.HIGH)
    ]
    assert ms.sort_hooks(hooks) == [hooks[3], hooks[0], hooks[2], hooks[1]]
    for wrong, error in [(101, ValueError), ("soon", KeyError), (1.5, TypeError)]:
        with pytest.raises(error, match="riority"):
            ms.get_priority(wrong)


def test_a_processor_can_be_replaced_and_the_none_hook_only_announces_the_forward(tmp_path):
    calls = []

    class Processor(ms.OptimizerProcessor):
        def before_forward(self, trainer):
            calls.append(trainer.iter)

    hook, snapshot = ms.NoneOptimizerHook(), Snapshot(MLP())
    hook.set_processor(Processor())
    Trainer(snapshot.model, [hook], 2, tmp_path).run(BATCHES[:2])
    snapshot.assert_unchanged()
    assert calls == [0, 1] and Processor.clip_grads(snapshot.model.parameters(), max_norm=1) is None


def test_callbacks_fall_back_on_the_general_ones():
    class Counting(ms.Hook):
        def before_iter(self, trainer):
            trainer.append(1)

    calls, hook = [], Counting()
    hook.before_train_iter(calls), hook.before_val_iter(calls), hook.after_train_iter(calls)
    assert calls == [1, 1] and hook.get_triggered_stages() == [
        "before_train_iter",
        "before_val_iter",
    ]


def test_torchs_encoder_does_not_pass_over_wrapped_layers():
    model = models.Encoder().eval()
    ms.convert_sparse_network(model)
    ms.update_network_sparsity(model, 0.9)
    expected = models.logits(model)
    with torch.no_grad():
        assert_outputs_close(models.logits(model), expected)


def test_without_modelscope_the_error_says_to_install_from_a_clone(monkeypatch):
    monkeypatch.setitem(sys.modules, "modelscope.trainers.hooks.builder", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[modelscope\]' in a clone"):
        ms.register_with_modelscope(ms.SparsityHook)
