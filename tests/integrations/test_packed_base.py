"""A packed model as the base of further training: under LoRA, and under Trainer."""

import copy

import pytest
import torch
import transformers

import torchsparse_ext as tsx
import torchsparse_ext.integrations.transformers
from tests import models
from tests.nn.test_experts import EXPERTS, mixture

peft = pytest.importorskip("peft", reason="needs the extra 'peft'")

BLOCKS = r"\.(layers|h)\."
BASES = {
    "int4": [tsx.Quantize("", 4, group_size=16)],
    "sparse": [tsx.Prune(BLOCKS, 0.7)],
    "rounded inputs": [tsx.Quantize(BLOCKS, 8), tsx.QuantizeActivations(BLOCKS, symmetric=False)],
}


def train(model, folder):
    rows = [{"input_ids": row, "labels": row} for row in models.tokens()]
    arguments = transformers.TrainingArguments(
        folder, max_steps=10, learning_rate=1e-2, report_to=[], use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    return before - trainer.evaluate()["eval_loss"]


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*does not quantize its input")
@pytest.mark.parametrize("rules", BASES.values(), ids=BASES)
@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_lora_trains_reloads_and_merges(build, rules, tmp_path):
    tsx.compress(build(), rules).pack().save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(load(tmp_path / "base"), config)
    assert train(model, tmp_path) > 0.05
    assert all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    expected = models.logits(model.eval())

    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(load(tmp_path / "base"), tmp_path / "adapter")
    for each in (reloaded, load(tmp_path / "adapter")):
        torch.testing.assert_close(models.logits(each), expected)
    with pytest.raises(RuntimeError, match=r"unpack\(model\) before .* merge"):
        reloaded.merge_and_unload()
    merged = tsx.unpack(reloaded).merge_and_unload()
    tolerance = 0.02 if rules is BASES["rounded inputs"] else 1e-5
    torch.testing.assert_close(models.logits(merged), expected, atol=tolerance, rtol=0)


def test_peft_trains_and_reloads_an_unpacked_copy_of_a_module_to_save(tmp_path):
    base = tsx.compress(models.llama(), tsx.Quantize("", 4)).pack()
    with pytest.warns(UserWarning, match="PackedLinear's weight cannot be trained"):
        base.lm_head.requires_grad_()
    config = peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(copy.deepcopy(base), config)
    assert train(model, tmp_path) > 0.05
    assert not torch.equal(model.lm_head.modules_to_save.default.weight, base.lm_head.weight)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(models.logits(reloaded), models.logits(model.eval()))


@pytest.mark.filterwarnings("ignore:A packed embedding and its tied head were unpacked")
@pytest.mark.parametrize("build", [models.llama, models.gpt2])
def test_trainable_tokens_act_on_a_packed_base_as_on_a_dense_one(build, tmp_path):
    packed = tsx.compress(build(), tsx.Quantize("", 8)).pack()
    config = peft.LoraConfig(
        target_modules=r".*(q_proj|c_fc)",
        fan_in_fan_out=build is models.gpt2,
        trainable_token_indices=[3, 5],
    )
    dense = peft.get_peft_model(tsx.unpack(copy.deepcopy(packed)), config)
    for name, parameter in dense.named_parameters():
        parameter.data += "trainable_tokens_delta" in name
    dense.save_pretrained(tmp_path)
    found = peft.PeftModel.from_pretrained(packed, tmp_path)
    torch.testing.assert_close(models.logits(found), models.logits(dense.eval()), atol=1e-4, rtol=0)


def test_adding_lora_decodes_no_weight(monkeypatch):
    model = tsx.compress(models.llama(), BASES["int4"]).pack()
    monkeypatch.delattr(type(model.lm_head.packed_weight), "decode")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    assert any(parameter.requires_grad for parameter in model.parameters())


def test_trainer_refuses_a_packed_model_and_each_remedy_works(tmp_path):
    model = tsx.compress(models.llama(), tsx.Quantize(BLOCKS, 4)).pack()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"q_proj is packed.*LoRA.*unpack.*requires_grad_"):
        train(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert train(tsx.unpack(copy.deepcopy(model)), tmp_path) > 0.05
    model.model.requires_grad_(False)
    assert train(model, tmp_path) > 0.05


def logits_under_lora(model, **targets):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
    return models.logits(peft.get_peft_model(model, config))


@pytest.mark.parametrize("form", ["mixtral", "llama4_text"])
def test_lora_adds_to_experts_in_training_and_warns_of_packed_ones(form):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    model = tsx.compress(mixture(form), tsx.Prune(EXPERTS, 0.0)).model
    expected = logits_under_lora(mixture(form), **targets)
    torch.testing.assert_close(logits_under_lora(model, **targets), expected)
    with pytest.warns(RuntimeWarning, match="no parameter was matched"):
        logits_under_lora(tsx.compress(mixture(form), tsx.Quantize(EXPERTS, 8)).pack(), **targets)


@pytest.mark.parametrize("cls", [torch.nn.Conv1d, torch.nn.Conv2d])
def test_lora_adds_to_a_packed_convolution(cls):
    packed = tsx.compress(torch.nn.Sequential(cls(8, 8, 3)), tsx.Quantize("", 8)).pack()
    x, outputs = torch.randn(8, 8, 8), []
    for model in (tsx.unpack(copy.deepcopy(packed)), packed):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        outputs.append(peft.get_peft_model(model, config)(x))
    torch.testing.assert_close(*outputs)
