// The submodule `_C.cuda`, which exists only in a build with nvcc. Tensors and the stream arrive as
// addresses, and every call releases the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

#include "kernels.h"

namespace tsx::cuda {

inline void bind([[maybe_unused]] pybind11::module_& parent) {
#ifdef TSX_CUDA
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  pybind11::module_ module = parent.def_submodule("cuda");
  module.def("check_device", check_device, without_gil);
  module.def("topk_workspace_bytes", topk_workspace_bytes);
  module.def(
      "topk_mask",
      [](uintptr_t scores, int dtype, int64_t rows, int64_t cols, int64_t k, bool absolute,
         uintptr_t prefer, uintptr_t mask, uintptr_t workspace, int multiprocessors, int device,
         uintptr_t stream) {
        topk_mask(reinterpret_cast<const void*>(scores), Dtype{dtype}, rows, cols, k, absolute,
                  reinterpret_cast<const uint8_t*>(prefer), reinterpret_cast<uint8_t*>(mask),
                  reinterpret_cast<void*>(workspace), multiprocessors, device,
                  reinterpret_cast<void*>(stream));
      },
      without_gil);
#endif
}

}  // namespace tsx::cuda
