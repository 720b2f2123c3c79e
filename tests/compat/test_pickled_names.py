"""Whatever a pickle of version 0.1.0 can name in `compat` is still found."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

# Every class of that version's modules, every public function, and the one function used as a hook.
RELEASED = {
    "compat._shared": "ConfigError Unsaved Refreshing",
    "compat.deepspeed._layers": (
        "_Compress LinearLayer_Compress Conv2dLayer_Compress Embedding_Compress"
    ),
    "compat.deepspeed._moq": "Quantizer",
    "compat.deepspeed._parallel": (
        "_Exchange _Parallel ColumnParallelLinear_Compress RowParallelLinear_Compress"
    ),
    "compat.deepspeed._recipe": "to_recipe",
    "compat.deepspeed._selection": "Selection is_module_compressible",
    "compat.deepspeed._snip": "_Snip _Units Pruner",
    "compat.deepspeed._switches": "Clock _MoQ",
    "compat.deepspeed._transforms": (
        "Switched TopK Masking UnitMasking WeightRounding _SettledGrid Settled InputRounding "
        "QuantAct"
    ),
    "compat.deepspeed.compress": "init_compression redundancy_clean student_initialization",
    "compat.deepspeed.config": "get_compression_config",
    "compat.deepspeed.helper": (
        "recursive_getattr recursive_setattr module_replacement compression_preparation "
        "fix_compression convert_conv1d_to_linear generate_pruners register_on_step_begin "
        "rewrite_optimizer_step _begin_step"
    ),
    "compat.deepspeed.scheduler": "compression_scheduler",
    "compat.deepspeed.utils": (
        "TopKBinarizer _Quantizer SymQuantizer AsymQuantizer TernaryQuantizer BinaryQuantizer"
    ),
    "compat.modelscope._hook": "Priority get_priority sort_hooks Hook register_with_modelscope",
    "compat.modelscope._optimizer_hook": "OptimizerProcessor OptimizerHook NoneOptimizerHook",
    "compat.modelscope._pst": (
        "SparseBinarizer _LayersPST SparseLinear convert_sparse_network update_network_sparsity "
        "generate_sparse_model schedule_sparsity_ratio"
    ),
    "compat.modelscope._sparsity_hook": "SparsityHook",
    "compat.torch_ao": "_StandsForTorchs FakeSparsity swap_module adopt_masks",
    "compressor.watching": "GradientWatch",  # which a pickled compression_scheduler holds
}
RENAMED = {
    "Unsaved": "KeylessTransform",
    "Refreshing": "RerankingLayer",
    "Clock": "StepTracker",
    "_MoQ": "_MoQSchedule",
    "Switched": "TechniqueTransform",
    "UnitMasking": "StructuredMasking",
    "WeightRounding": "DeepSpeedWeightQuantizer",
    "InputRounding": "DeepSpeedActivationQuantizer",
    "Settled": "CleanedQuantizer",
    "_SettledGrid": "_CleanedGrid",
    "GradientWatch": "GradientHooks",
}


@pytest.mark.parametrize("module", RELEASED)
def test_each_released_name_leads_to_its_successor(module):
    for name in RELEASED[module].split():
        found = pickle.Unpickler(io.BytesIO()).find_class(f"torchsparse_ext.{module}", name)
        assert found.__name__ == RENAMED.get(name, name)


def test_a_renamed_module_is_found_before_compat_is_imported():
    script = (
        "import io, pickle\n"
        "find = pickle.Unpickler(io.BytesIO()).find_class\n"
        "find('torchsparse_ext.compat.deepspeed._transforms', 'QuantAct')()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
