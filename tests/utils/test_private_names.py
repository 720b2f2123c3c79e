"""What the package assumes of torch beyond its public API."""

import pytest
import torch

from torchsparse_ext.nn import compilations, tensor_parallel
from torchsparse_ext.utils.private_names import check_torch


@pytest.mark.filterwarnings("error")
def test_a_missing_name_is_reported_with_what_needs_it(monkeypatch):
    check_torch()
    monkeypatch.delattr(torch, "_assert_async")
    with pytest.warns(UserWarning, match="_assert_async, which .* needs for packed embeddings"):
        check_torch()


@pytest.mark.parametrize(
    ("ours", "decorate"),
    [
        (compilations.count_compilation, torch.compiler.assume_constant_result),
        (tensor_parallel.effective_weight, torch.compiler.disable),
    ],
)
def test_marks_set_without_importing_the_compiler_are_those_that_it_sets(ours, decorate):
    assert vars(ours) and vars(ours).items() <= vars(decorate(lambda: None)).items()
