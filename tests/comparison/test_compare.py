import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torchsparse_ext as tsx
from tests import models
from torchsparse_ext.comparison import timing
from torchsparse_ext.comparison.metrics import Mean


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(timing, "_MAX_ROUNDS", 1)


def with_a_pruned_copy(model, targets=r"\.layer\."):
    return model.eval(), tsx.compress(copy.deepcopy(model), tsx.Prune(targets, 0.7)).pack()


def bert(head="Model", **options):
    config = models.bert(initializer_range=0.2, **options).config
    return with_a_pruned_copy(getattr(transformers, f"Bert{head}")(config))


def padded(seed=0):
    mask = (torch.arange(10) < torch.tensor([[10], [7], [3], [5]])).long()
    ids = torch.randint(1, models.VOCAB, mask.shape, generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids * mask, "attention_mask": mask}


@torch.no_grad()
def rows(model, batches, key):
    return torch.cat([model(**batch)[key][batch["attention_mask"].bool()] for batch in batches])


def test_logits_are_compared_by_their_top_answers_and_divergence_without_padding():
    pair, batches = bert("ForMaskedLM"), [padded(0), padded(1)]
    found = tsx.compare(*pair, iter(batches))
    before, after = (rows(model, batches, "logits").log_softmax(1) for model in pair)
    agreement = float((before.argmax(1) == after.argmax(1)).double().mean())
    assert 0 < found.fidelity == found.agreement == agreement < 1 and found.count == 50
    kl = F.kl_div(after, before, log_target=True, reduction="batchmean")
    assert found.kl == pytest.approx(float(kl), rel=1e-4) and found.cosine is None
    sizes = [tsx.report(model).nbytes for model in pair]
    assert [found.original_nbytes, found.compressed_nbytes] == sizes
    text = " ".join(str(found).split())
    assert f"same top answer {agreement:.1%}" in text and "smaller" in text and "50 answers" in text


@pytest.mark.parametrize(
    "forward",
    [None, lambda model, b: model(b["input_ids"], b["attention_mask"]).last_hidden_state],
    ids=["named", "bare"],
)
def test_hidden_states_are_compared_by_their_mean_cosine(forward):
    pair, batches = bert(), [padded()]
    found = tsx.compare(*pair, batches, forward)
    cosines = F.cosine_similarity(*(rows(model, batches, "last_hidden_state") for model in pair))
    assert (
        found.fidelity == found.cosine == pytest.approx(float(cosines.mean())) and cosines.max() < 1
    )


def test_a_single_score_is_compared_by_a_correlation_that_sees_a_shift():
    original, batches = nn.Linear(4, 1), [torch.randn(50, 4), torch.randn(30, 4)]
    shifted = copy.deepcopy(original)
    assert tsx.compare(original, shifted, batches).fidelity == 1
    with torch.no_grad():
        shifted.bias += original(torch.cat(batches)).std(correction=0)
    found = tsx.compare(original, shifted, batches, lambda model, x: model(x)[:, 0])
    assert found.fidelity == found.correlation == pytest.approx(2 / 3) and found.agreement is None
    reranker = tsx.compare(*bert("ForSequenceClassification", num_labels=1), [padded()])
    assert (reranker.metric, reranker.count) == ("correlation", 4)


def test_answer_spans_are_ranked_over_the_positions_that_are_not_padding():
    original, other = bert("ForQuestionAnswering")[0], None
    other = copy.deepcopy(original)

    def forward(model, batch):
        output = model(**batch)
        output.start_logits[batch["attention_mask"] == 0] = 99.0 * (model is other)
        return output

    found = tsx.compare(original, other, [padded()], forward)
    assert (found.agreement, found.kl, found.count) == (1, 0, 8)


@pytest.mark.parametrize(
    ("last", "metric"), [(nn.LogSoftmax(1), "agreement"), (nn.LayerNorm(8), "cosine")]
)
def test_a_bare_tensor_gets_both_figures_and_the_last_layer_decides_between_them(last, metric):
    pair = with_a_pruned_copy(nn.Sequential(*models.mlp(), last), nn.Linear)
    found = tsx.compare(*pair, [(torch.randn(64, 48), torch.zeros(64))])
    assert found.agreement != found.cosine and found.fidelity == getattr(found, metric)


def test_a_map_of_features_has_a_vector_for_each_pixel():
    pair = with_a_pruned_copy(models.resnet().resnet, "stages")
    assert tsx.compare(*pair, [torch.randn(2, 3, 16, 16)]).count == 2 * 4 * 4


def test_nan_is_a_total_loss_in_the_copy_and_an_error_in_the_original():
    original, batches = models.mlp(), [torch.randn(64, 48)]
    broken = copy.deepcopy(original)
    nn.init.constant_(broken[0].bias, torch.nan)
    found = tsx.compare(original, broken, batches)
    assert (found.agreement, found.cosine, found.kl) == (0, 0, math.inf)
    with pytest.raises(ValueError, match="original's own outputs hold NaN"):
        tsx.compare(broken, original, batches)


def test_the_models_run_without_dropout_and_are_left_as_they_were():
    original = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    original[2].eval()
    assert tsx.compare(original, copy.deepcopy(original), [torch.randn(64, 8)]).kl == 0
    assert [m.training for m in original] == [True, True, False]
    assert not original[0].num_batches_tracked and not original._forward_hooks


def test_the_speedup_is_taken_on_the_largest_batch(monkeypatch):
    pair, seen = (models.mlp(), models.mlp()), []
    seconds = {pair[0]: 6.0, pair[1]: 2.0}
    monkeypatch.setattr(timing, "_seconds", lambda c: seen.append(c.args[1]) or seconds[c.args[0]])
    batches = [torch.randn(size, 48) for size in (2, 9, 4)]
    assert tsx.compare(*pair, batches).speedup == 3 and all(x is batches[1] for x in seen)


def test_the_standard_error_allows_for_batches_whose_rows_go_together():
    mixed, sorted_ = Mean(), Mean()
    for index in range(4):
        mixed.add_(torch.arange(100) % 2)
        sorted_.add_(torch.full((100,), index % 2))
    assert (mixed.standard_error, sorted_.standard_error) == pytest.approx((0.025, 0.25))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda m, x: (m, m, [x]), ValueError, "same object.*deepcopy"),
        (lambda m, x: (m, models.mlp(), []), ValueError, "nothing to compare"),
        (lambda m, x: (m, models.mlp(), x), TypeError, "put it in a list"),
        (lambda m, x: (m, models.mlp(outputs=9), [x]), ValueError, r"shapes \[\[4, 8\]\]"),
        (lambda m, x: (m, models.mlp(), [x], lambda m, x: m(x).sum()), ValueError, "pass forward="),
    ],
)
def test_wrong_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tsx.compare(*arguments(models.mlp(), torch.randn(4, 48)))
