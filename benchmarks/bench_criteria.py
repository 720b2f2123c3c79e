"""Times a DistilBERT training step with learned pruning scores, updating all masks each step."""

import pytest
import torch

import torchsparse_ext as tsx
from torchsparse_ext.compat.modelscope._pst import FACTORS

from .harness import ALL_THREADS, plural, within
from .models import BLOCKS, distilbert, token_ids, training_step

SPARSITY = 0.875  # all three libraries round this to the same number of weights


def sentences():
    return {"input_ids": token_ids(8, 32), "labels": torch.randint(2, (8,))}


def compressed(criterion):
    model = distilbert()
    compressor = tsx.compress(model, [tsx.Prune(BLOCKS, SPARSITY, criterion=criterion)])
    layers = {n: m for n, m in model.named_modules() if isinstance(m, tsx.SparseLinear)}
    return model, compressor, layers


def check_gradients(batch, ours, theirs, pairs):
    """Compare the gradients too, since equal losses do not show that the scores train alike."""
    for model in (ours, theirs):
        model.eval()(**batch).loss.backward()
    for own, other in pairs:
        within(1e-2)("its gradient", own.grad, other.grad)
    ours.zero_grad(), theirs.zero_grad()


def run(compare, criterion, model, compressor, batch, peer, peer_model, facts=None):
    def check(name, our_loss, its_loss):
        if name == peer:  # the dense model gives other outputs, so it is only timed
            within(1e-3)(name, our_loss, its_loss)

    compare(
        "Learned criteria",
        f"{criterion}, 8 x 32 tokens, {plural(torch.get_num_threads(), 'thread')}",
        training_step(model, batch, compressor),
        {
            peer: training_step(peer_model, batch),
            "a dense step": training_step(distilbert(), batch),
        },
        check=check,
        facts=facts,
        seconds=0,
    )


def bench_movement(compare):
    theirs = pytest.importorskip("deepspeed.compression", reason="needs deepspeed==0.16.9")
    torch.set_num_threads(ALL_THREADS)
    (model, compressor, layers), batch, pairs = compressed("movement"), sentences(), []
    group = {"params": {"dense_ratio": 1 - SPARSITY}, "modules": [BLOCKS]}
    technique = {"shared_parameters": {"enabled": True, "method": "topk"}}
    technique["different_groups"] = {"blocks": group}
    peer = theirs.init_compression(
        distilbert(), {"compression_training": {"sparse_pruning": technique}}
    )
    for name, layer in layers.items():
        other = peer.get_submodule(name)
        other.sparse_pruning_enabled = True  # its scheduler crashes on sparse pruning
        pairs.append((layer.pruning.scores, other.sparse_mask_scores))
        for scores in pairs[-1]:  # start from the same ranking as our first masks
            scores.data = layer.weight.detach().abs()
    check_gradients(batch, model, peer, pairs)
    run(compare, "movement", model, compressor, batch, "DeepSpeed topk", peer)


def training_bytes(model, batch):
    """Return the bytes of the gradients and AdamW state of the blocks' linear layers."""
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=0.0, fused=True)
    model(**batch).loss.backward()
    optimizer.step()
    blocks = model.distilbert.transformer.modules()
    parameters = [p for m in blocks if isinstance(m, torch.nn.Linear) for p in m.parameters()]
    tensors = [t for p in parameters for t in (p.grad, *optimizer.state[p].values())]
    model.zero_grad()
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def bench_pst(compare):
    module = "modelscope.trainers.hooks.compression.utils"
    theirs = pytest.importorskip(module, reason="needs the extra 'modelscope'")
    torch.set_num_threads(ALL_THREADS)
    model, compressor, layers = compressed("pst")
    batch, peer, pairs = sentences(), distilbert(), []
    theirs.convert_sparse_network(peer.distilbert.transformer, "pst", 8, 1.0, 8, 1.0, 1.0)
    theirs.update_network_sparsity(peer, SPARSITY)
    for name, layer in layers.items():
        for own, other in FACTORS.items():
            pair = getattr(layer.pruning, own), getattr(peer.get_submodule(name), other)
            pair[1].data.copy_(pair[0])
            pairs += [pair] * (own in "vbrc")  # U and A get no gradient while V and B are zero
    check_gradients(batch, model, peer, pairs)
    ours, full = training_bytes(model, batch), training_bytes(distilbert(), batch)
    facts = {
        "Gradients and Adam state": f"{ours / 1e6:.1f} of {full / 1e6:.0f} MB, {ours / full:.1%}"
    }
    run(compare, "pst", model, compressor, batch, "ModelScope PST", peer, facts)
