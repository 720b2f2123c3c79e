"""Importing this adds a mock MPS device. It has the ops that torch's own table gives MPS."""

from importlib import resources

import torch
import yaml

from tests.gpu.mock import devices

# What torch 2.13's table gives MPS and that of 2.8, the oldest that is supported, does not.
ADDED_SINCE_OLDEST = """
    _assert_async _cdist_backward _cholesky_solve_helper _dirichlet_grad _embedding_bag
    _embedding_bag_backward _embedding_bag_dense_backward _embedding_bag_forward_only
    _embedding_bag_per_sample_weights_backward _logcumsumexp _sample_dirichlet _standard_gamma
    _standard_gamma_grad _to_sparse _unique avg_pool3d avg_pool3d_backward cauchy
    cholesky_inverse gcd geometric grid_sampler_2d_backward grid_sampler_3d
    grid_sampler_3d_backward igamma igammac index_reduce kthvalue lcm linalg_householder_product
    linalg_lu linalg_qr log_normal max_pool3d_with_indices max_pool3d_with_indices_backward
    max_unpool2d max_unpool3d mvlgamma native_dropout native_dropout_backward nonzero_static
    unique_dim vdot
"""


def ops_with_mps_kernels():
    path = resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    table = {e["func"].partition("(")[0]: e for e in yaml.load(path.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        keys = {key for keys in entry.get("dispatch", ()) for key in keys.split(", ")}
        delegate = entry.get("structured_delegate")
        return "MPS" in keys or (delegate is not None and has_kernel(table[delegate]))

    added = ADDED_SINCE_OLDEST.split()
    old = {name: e for name, e in table.items() if name.partition(".")[0].rstrip("_") not in added}
    return {name for name, entry in old.items() if has_kernel(entry)}


devices.install("mps", 1, ops_with_mps_kernels().__contains__)


def _attention(*args, **kwargs):
    return torch._scaled_dot_product_attention_math(*args, **kwargs)[0]


# A CPU build lacks the code with which these two choose MPS's kernels.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("linear", torch.ops.aten.linear.default.decompose, "AutogradMPS")
_LIBRARY.impl("scaled_dot_product_attention", _attention, "AutogradMPS")
