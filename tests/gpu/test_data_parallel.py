"""Under `nn.DataParallel`, which Trainer turns on for two GPUs, all goes as it does on one."""

import copy
import threading
import warnings

import pytest
import torch
import transformers
from torch import nn

import torchsparse_ext as tsx
from tests import models
from tests.gpu.machine import needs_two_gpus
from tests.gpu.rules import TRAINED
from tests.numerics import assert_outputs_close
from torchsparse_ext.compat import deepspeed, modelscope
from torchsparse_ext.integrations.transformers import CompressionCallback

pytestmark = [
    pytest.mark.gpu,
    needs_two_gpus,
    pytest.mark.usefixtures("quick_backend"),
    pytest.mark.filterwarnings("ignore:Was asked to gather"),
]

IDS = torch.randint(1, models.VOCAB, (4, 10), generator=torch.Generator().manual_seed(0))


def parallel(model):
    return nn.DataParallel(model, [0, 1])


def tied_llama():
    return models.llama(tie_word_embeddings=True)


def output_of(model, x):
    output = model(x.cuda())
    return getattr(output, "logits", output)


def assert_same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-5)


def assert_trains_alike(build, prepare, x):
    """`prepare` compresses the model, and returns its compressor if it has one."""
    trained = []
    for wrap in (lambda model: model, parallel):
        torch.manual_seed(0)
        trained.append(model := build().cuda())
        compressor, optimizer = prepare(model), torch.optim.SGD(model.parameters(), 0.1)
        if compressor is not None:
            compressor.attach(optimizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*raw weight")
            for _ in range(2):
                optimizer.zero_grad()
                output_of(wrap(model), x).square().mean().backward()
                optimizer.step()
    assert_same_state(*trained)


@pytest.mark.parametrize("name", sorted(TRAINED.keys() - {"static activations"}))
def test_each_kind_of_rule(name):
    assert_trains_alike(models.mlp, lambda m: tsx.compress(m, TRAINED[name]), torch.randn(6, 48))


SHARED = {
    "tied weights": (tied_llama, [tsx.Quantize("lm_head", 8), tsx.Prune("lm_head", 0.5)]),
    "tied scores": (tied_llama, [tsx.Prune("lm_head", 0.5, criterion="movement")]),
    "heads": (models.bert, [tsx.Prune(r"attention\.output\.dense", 0.5, pattern="heads")]),
    "torch's attention": (models.Encoder, [tsx.Prune("_proj", 0.5), tsx.Quantize("_proj", 8)]),
}


@pytest.mark.parametrize("name", SHARED)
def test_layers_that_share_a_module_train_and_run_packed(name):
    build, rules = SHARED[name]
    assert_trains_alike(build, lambda model: tsx.compress(model, rules), IDS)
    packed = tsx.compress(build().cuda().eval(), rules).pack()
    with torch.no_grad():
        assert_outputs_close(output_of(parallel(packed), IDS), output_of(packed, IDS))


def test_a_static_range_covers_every_replica():
    model, x = models.mlp().cuda(), torch.randn(6, 48)
    x[0, 0], x[-1, 0] = -20, 30
    compressor = tsx.compress(model, TRAINED["static activations"])
    parallel(model)(x.cuda())
    compressor.step()
    assert model[0].activation_quantizer.range.tolist() == [-20, 30]


def test_deepspeeds_and_modelscopes_layers():
    def with_topk(model):
        shared = {"enabled": True, "schedule_offset": 0, "method": "topk"}
        groups = {"all": {"params": {"dense_ratio": 0.5}, "modules": ["0"]}}
        config = {"sparse_pruning": {"shared_parameters": shared, "different_groups": groups}}
        deepspeed.init_compression(model, {"compression_training": config})
        model[0].sparse_pruning_enabled = True

    def with_pst(model):
        modelscope.convert_sparse_network(model, "pst", 2, 1.0, 2, 1.0, 1.0)
        modelscope.update_network_sparsity(model, 0.5)

    for prepare in (with_topk, with_pst):
        assert_trains_alike(models.mlp, prepare, torch.randn(6, 48))


def test_a_packed_model_passes_gradients_and_keeps_its_buffers_aligned():
    model = tsx.compress(models.mlp().cuda(), [tsx.Quantize(nn.Linear, 4)]).pack()
    model.register_buffer("odd", torch.zeros(3, dtype=torch.uint8, device="cuda"))
    x = torch.randn(6, 48, device="cuda", requires_grad=True)
    grads = [torch.autograd.grad(m(x).square().sum(), x) for m in (parallel(model), model)]
    assert_outputs_close(*grads)
    assert nn.parallel.replicate(model, [0, 1])[1][0].packed_weight.data.data_ptr() % 16 == 0


def test_replicas_that_overlap_each_distil_their_own_batch():
    student = tied_llama().cuda().train()
    tsx.Distillation(student, copy.deepcopy(student)).attach()
    both = threading.Barrier(2, timeout=60)
    student.model.layers[1].register_forward_pre_hook(lambda *_: (both.wait() and None) or None)
    assert parallel(student)(IDS.cuda()).loss.abs().max() < 1e-5


@pytest.mark.parametrize("wrap_teacher", [False, True])
def test_a_distillation_of_a_wrapped_student(wrap_teacher):
    student, teacher = tied_llama().cuda(), tied_llama().cuda()
    batch = {"input_ids": IDS.cuda(), "attention_mask": (IDS > 9).cuda(), "use_cache": False}
    wrapped = tsx.Distillation(parallel(student), parallel(teacher) if wrap_teacher else teacher)
    loss = wrapped(**batch)
    on_the_cpu = {key: torch.as_tensor(value).cpu() for key, value in batch.items()}
    assert_outputs_close(loss.cpu(), tsx.Distillation(student.cpu(), teacher.cpu())(**on_the_cpu))


def test_trainer_prunes_and_distils_on_both_gpus(tmp_path):
    def trained(gpus):
        torch.manual_seed(0)
        model, teacher = tied_llama(), tied_llama()
        rules = [tsx.Prune("mlp", 0.5, schedule=tsx.Schedule(end=0.5)), tsx.Quantize("lm_head", 8)]
        distillation = tsx.Distillation(model, teacher, hidden_weight=0, task_weight=0.5)
        callback = CompressionCallback(tsx.compress(model, rules), distillation=distillation)
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4 // gpus, max_steps=2, optim="sgd",
            learning_rate=0.1, save_strategy="no", report_to=[], disable_tqdm=True,
        )  # fmt: skip
        assert arguments.n_gpu >= 2
        arguments._n_gpu = gpus
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
        return model

    assert_same_state(trained(gpus=2), trained(gpus=1))
