"""The one run that each library is asked to make, and the same run in a plain loop."""

import torch

import torchsparse_ext as tsx
from tests import models

STEPS, LEARNING_RATE = 10, 0.05


def examples(count=8 * STEPS):
    ids = torch.randint(1, models.VOCAB, (count, 10), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def loader(batch_size, count=8 * STEPS):
    return torch.utils.data.DataLoader(examples(count), batch_size)


def gpt2(**overrides):
    model = models.gpt2(**overrides)
    model.loss_type = "ForCausalLM"  # or Trainer also counts the first token, which has no loss
    return model


def fresh(build=gpt2):
    torch.manual_seed(0)
    return build()


def compressed(build=gpt2, total_steps=None, **prune_options):
    rules = models.scheduled_rules(**prune_options)
    return tsx.compress(fresh(build), rules, total_steps=total_steps)


def distilling():
    """Distill no hidden states: their error is relative to each batch, so it cannot accumulate."""
    compressor, teacher = compressed(), gpt2(initializer_range=0.05)
    return compressor, tsx.Distillation(compressor.model, teacher, hidden_weight=0, task_weight=0.5)


def plain_loop(compressor, loss_of=None):
    """Train with SGD on batches of 8."""
    model = compressor.model
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    compressor.attach(optimizer, total_steps=STEPS)
    for batch in loader(8):
        (loss_of(**batch) if loss_of else model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_same_state(actual, expected, exactly=True):
    """Masks, bit widths and step counts must be equal even without `exactly`."""
    tolerances = {"rtol": 0, "atol": 0 if exactly else 1e-5}
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), **tolerances)


def hook_count(model):
    modules = [model, *model.transformer.h]
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules)
