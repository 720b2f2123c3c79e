"""Tiny real models, and what the tests do with them."""

import torch
from torch import nn

import torchsparse_ext as tsx

VOCAB = 61


def mlp(inputs=48, hidden=64, outputs=8):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def convnet():
    return nn.Sequential(
        nn.Conv2d(4, 16, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 8, 3, stride=2, groups=2, bias=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 4),
    )


def bert(**overrides):
    """With a head, and its bias, tied."""
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    options = sizes | no_dropout | {"num_attention_heads": 2, "max_position_embeddings": 16}
    return BertForMaskedLM(BertConfig(vocab_size=VOCAB, **options | overrides))


def gpt2(**overrides):
    """With Conv1D layers and a tied head."""
    from transformers import GPT2Config, GPT2LMHeadModel

    options = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16}
    options |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    options |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=VOCAB, **options | overrides))


def llama(**overrides):
    from transformers import LlamaConfig, LlamaForCausalLM

    options = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    options |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0}
    return LlamaForCausalLM(LlamaConfig(**{"vocab_size": VOCAB} | options | overrides))


def t5(**overrides):
    from transformers import T5Config, T5ForConditionalGeneration

    options = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    options |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
    return T5ForConditionalGeneration(T5Config(vocab_size=VOCAB, **options | overrides))


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = ViTConfig(num_attention_heads=2, image_size=8, patch_size=4, **sizes)
    return ViTForImageClassification(config)


def resnet():
    """Two bottleneck blocks, whose BatchNorms turn zero into something else."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[2], num_labels=3)
    return with_trained_norms(ResNetForImageClassification(config))


def with_trained_norms(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) and module.affine:
            nn.init.uniform_(module.bias, 0.5, 1)
            nn.init.normal_(module.running_mean)
    return model


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 32, padding_idx=0)
        layer = nn.TransformerEncoderLayer(32, 2, 72, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(32, VOCAB)

    def forward(self, ids):
        return self.head(self.encoder(self.embed(ids), src_key_padding_mask=ids == 0))


TRANSFORMERS = {"bert": bert, "gpt2": gpt2, "encoder": Encoder}
LAYERS = r"\.(layer|h)\.|linear\d|out_proj|word_embeddings|wte|^embed"


def tokens(seed=0, batch=4):
    ids = torch.randint(1, VOCAB, (batch, 10), generator=torch.Generator().manual_seed(seed))
    ids[0, 7:] = 0
    return ids


def logits(model, ids=None):
    output = model(tokens() if ids is None else ids)
    return getattr(output, "logits", output)


def loss_of(model, ids):
    return nn.functional.cross_entropy(logits(model, ids).flatten(0, 1), ids.flatten())


def train(model, optimizer, steps):
    """One step on a fixed batch for each number in `steps`; returns the losses."""
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(model, tokens(step))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def scheduled_rules(**prune_options):
    """For ten steps."""
    return [
        tsx.Prune(LAYERS, 0.8, schedule=tsx.Schedule(end=0.6, every=2), **prune_options),
        tsx.Quantize(LAYERS, 4, group_size=16, schedule=tsx.Schedule(0.3, 0.8)),
    ]


def start_run(build, rules=None):
    """A model, its optimizer and its attached compressor."""
    model = build()
    compressor = tsx.compress(model, rules or scheduled_rules(), total_steps=10)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    compressor.attach(optimizer)
    return model, optimizer, compressor


def one_shot(model, sparsity=0.8, bits=4):
    rules = [tsx.Prune(LAYERS, sparsity), tsx.Quantize(LAYERS, bits, group_size=16)]
    return tsx.compress(model.eval(), rules)


def reloaded(model, build, folder):
    tsx.save(model, folder / "model.safetensors")
    return tsx.load(build().eval(), folder / "model.safetensors")


def training_layers(model):
    return {n: m for n, m in model.named_modules() if hasattr(m, "effective_weight")}


def pruned_count(layer):
    return int((~layer.mask).sum())


class Snapshot:
    """A model's classes and state, to show that something left it untouched."""

    def __init__(self, model):
        self.model, self.classes = model, [type(module) for module in model.modules()]
        self.state = {key: value.clone() for key, value in model.state_dict().items()}

    def assert_unchanged(self):
        assert [type(module) for module in self.model.modules()] == self.classes
        torch.testing.assert_close(
            dict(self.model.state_dict()), self.state, rtol=0, atol=0, equal_nan=True
        )
