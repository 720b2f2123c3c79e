// One build's table of kernels, in the order of the struct.
#include "kernels.h"

namespace tsx::cpu::TSX_ISA {

extern const Kernels kKernels = {
    topk_mask,     apply_mask,    fake_quantize, quantize,      plan_slices,   fill_slices,
    slices_linear, slices_lookup, fill_panels,   panels_linear, panels_lookup,
};

}  // namespace tsx::cpu::TSX_ISA
