"""The distillation loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchsparse_ext as tsx
from tests import models


def pair(build=models.gpt2, rules=None):
    teacher = build(initializer_range=0.2)
    student = copy.deepcopy(teacher)
    tsx.compress(student, rules or tsx.Prune(r"\.(h|layer)\.", 0.7))
    return student, teacher


def batch():
    ids = models.tokens()
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids}


def test_the_loss_is_its_formula_over_the_real_tokens():
    student, teacher = pair(models.bert)
    weights = {"logits_weight": 0.5, "hidden_weight": 2.0, "task_weight": 0.25}
    loss = tsx.Distillation(student, teacher, temperature=3, **weights)(**batch())
    ours, theirs = (m(**batch(), output_hidden_states=True) for m in (student, teacher))
    real = batch()["attention_mask"].bool()
    logs = [(output.logits[real] / 3).log_softmax(1) for output in (ours, theirs)]
    expected = 0.5 * 9 * F.kl_div(*logs, reduction="batchmean", log_target=True) + 0.25 * ours.loss
    for a, b in zip(ours.hidden_states[1:], theirs.hidden_states[1:], strict=True):
        expected = expected + 2 * F.mse_loss(a[real], b[real]) / b[real].square().mean()
    torch.testing.assert_close(loss, expected)


def test_training_on_it_recovers_the_teacher_which_stays_frozen():
    student, teacher = pair()
    snapshot, distill = models.Snapshot(teacher), tsx.Distillation(student, teacher)
    optimizer, losses = torch.optim.Adam(student.parameters(), 1e-2), []
    for _ in range(30):
        optimizer.zero_grad()
        (loss := distill(models.tokens())).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.2 * losses[0]
    assert not teacher.training and all(p.grad is None for p in teacher.parameters())
    snapshot.assert_unchanged()


def test_attached_it_is_the_students_loss_in_training_mode_only():
    student, teacher = pair()
    distill, own = tsx.Distillation(student, teacher), student(**batch()).loss
    expected = distill(**batch())
    with distill.attach():
        assert student(**batch()).loss == student(**batch())[0] == distill(**batch()) == expected
        assert student(batch()["input_ids"])[0].dim() == 0
        assert student.eval()(**batch()).loss == own
        with pytest.raises(RuntimeError, match="already attached"):
            distill.attach()
    assert student.train()(**batch()).loss == own


def test_kept_layers_learn_from_the_ones_that_they_were():
    teacher = models.gpt2(n_layer=3, initializer_range=0.2)
    for layer in (teacher.transformer.h[1].attn.c_proj, teacher.transformer.h[1].mlp.c_proj):
        layer.weight.data.zero_()  # so the block passes its input on
    student = tsx.compress(copy.deepcopy(teacher), tsx.KeepLayers(r"\.h$", [0, 2])).model
    assert tsx.Distillation(student, teacher)(**batch()) < 1e-6
    by_position = tsx.Distillation(student, teacher, layers=["transformer.h.1"])
    assert by_position(**batch()) > 0.1


def test_an_answer_is_never_sought_in_the_padding():
    from transformers import BertForQuestionAnswering

    config = models.bert(initializer_range=0.3).config
    student, teacher = BertForQuestionAnswering(config), BertForQuestionAnswering(config)
    distill, ids = tsx.Distillation(student, teacher), models.tokens()[:1]
    padded = distill(ids, attention_mask=ids != 0)
    torch.testing.assert_close(padded, distill(ids[:, :7]))
    assert torch.autograd.grad(padded, student.qa_outputs.weight)[0].isfinite().all()


def test_plain_tensors_and_a_single_output_work():
    student, teacher, x = models.mlp(outputs=1), models.mlp(outputs=1), torch.randn(9, 48)
    distill = tsx.Distillation(student, teacher)
    torch.testing.assert_close(distill(x), F.mse_loss(student(x), teacher(x)))
    with distill.attach(), pytest.raises(ValueError, match="no place for a loss"):
        student(x)


def test_checkpointing_gives_the_same_gradients():
    student, teacher = pair(models.bert)
    distill, weight = (
        tsx.Distillation(student, teacher),
        student.bert.encoder.layer[0].output.dense.weight,
    )
    expected = torch.autograd.grad(distill(**batch()), weight)
    student.gradient_checkpointing_enable({"use_reentrant": False})
    with distill.attach():
        torch.testing.assert_close(torch.autograd.grad(student(**batch()).loss, weight), expected)


def test_a_layer_inside_a_reentrant_checkpoint_is_refused():
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=True)

    student, teacher = (Checkpointed(models.mlp()) for _ in range(2))
    with pytest.raises(ValueError, match=r"0 runs without gradients.*use_reentrant=False"):
        tsx.Distillation(student, teacher, layers=["0"])(torch.ones(9, 48, requires_grad=True))


@pytest.mark.parametrize("role", ["student", "teacher"])
def test_layers_that_a_compiled_graph_hides_are_not_dropped_in_silence(role):
    both = {r: torch.nn.Sequential(models.mlp(outputs=48)) for r in ("student", "teacher")}
    x, expected = torch.ones(9, 48), tsx.Distillation(**both)(torch.ones(9, 48))
    both[role] = torch.compile(both[role].eval(), backend="eager")
    with torch.set_grad_enabled(role == "student"):
        both[role](x)
    with pytest.warns(UserWarning, match=r"no hidden term.*torch\.compiler\.reset"):
        tsx.Distillation(**both)(x)
    torch.compiler.reset()
    torch.testing.assert_close(tsx.Distillation(**both)(x), expected)


@pytest.mark.parametrize("hidden_weight", [0, 1])
def test_a_padded_encoder_of_torchs_is_compared_as_it_runs_in_training(hidden_weight):
    teacher, ids = models.Encoder(), models.tokens()
    distill = tsx.Distillation(copy.deepcopy(teacher), teacher, hidden_weight=hidden_weight)
    assert distill(ids).abs() < 1e-6
    tsx.compress(distill.student, tsx.Prune("linear", 0.7))
    loss = distill(ids)
    assert teacher.encoder.use_nested_tensor
    teacher.encoder.use_nested_tensor = False
    assert loss > 1e-3 and loss == distill(ids)


def test_mistakes_are_named():
    student, teacher = pair()
    with pytest.raises(ValueError, match=r"teacher is the student.*deepcopy"):
        tsx.Distillation(student, student)
    with pytest.raises(ValueError, match=r"teacher has no module 'transformer\.h\.1'"):
        tsx.Distillation(student, models.gpt2(n_layer=1))
    with pytest.raises(ValueError, match=r"transformer\.h\.0 has the shape \[4, 10, 32\] in the"):
        tsx.Distillation(student, models.gpt2(n_embd=16))(**batch())
    with pytest.raises(ValueError, match=r"task_weight needs a loss.*pass labels"):
        tsx.Distillation(student, teacher, task_weight=1)(models.tokens())
    with pytest.raises(ValueError, match=r"'transformer\.h' only holds modules"):
        tsx.Distillation(student, teacher, layers=["transformer.h"])
    with pytest.raises(ValueError, match="temperature must be a number"):
        tsx.Distillation(student, teacher, temperature=0)
