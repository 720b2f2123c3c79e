// One build's table of kernels.
#include "kernels.h"

namespace tsx::cpu::TSX_ISA {

#define TSX_ADDRESS(name) name,
extern const Kernels kKernels = {TSX_CPU_KERNELS(TSX_ADDRESS)};

}  // namespace tsx::cpu::TSX_ISA
