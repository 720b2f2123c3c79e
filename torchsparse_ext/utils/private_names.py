"""The private names of torch that the core has no public substitute for, checked once at import.

The CPU fast path, FSDP and the integrations check their own when they are first used.
"""

from operator import attrgetter

import torch

from .errors import warn

NEEDED_FOR = {
    "_C._are_functorch_transforms_active": "every op",
    "autograd.forward_ad._current_level": "every op",
    "_assert_async": "packed embeddings and training on CUDA",
    "nn.Module._replicate_for_data_parallel": "nn.DataParallel",
    "_C.DisableTorchFunctionSubclass": "reading the weight of a packed layer",
    "Tensor._make_wrapper_subclass": "a packed T5",
    "Tensor._version": "calibration, FSDP and GPU kernels",
    "Tensor._post_accumulate_grad_hooks": "the criterion 'snip_momentum'",
    "nn.Module._compiled_call_impl": "tensor parallel",
    "nn.Conv2d._conv_forward": "convolutions",
}


def check_torch() -> None:
    """Warn of each private name that this torch lacks, and of what will fail without it."""
    for name, feature in NEEDED_FOR.items():
        try:
            attrgetter(name)(torch)
        except AttributeError:
            warn(
                f"torch {torch.__version__} has no torch.{name}, which torchsparse_ext needs for "
                f"{feature}; upgrade torchsparse_ext, or use torch 2.8 to 2.16."
            )
