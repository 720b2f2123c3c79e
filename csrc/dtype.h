// The floating-point types that cross from Python, shared by every back end.
#pragma once

#include <cstdint>

namespace tsx {

// Numbered as DTYPE_CODES in torchsparse_ext/backends/native/extension.py.
enum class Dtype : int { kFloat32, kBFloat16, kFloat16 };

constexpr int itemsize(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Storage only: kernels widen to float on load and round to nearest even on store.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
inline auto with_dtype(Dtype dtype, Body&& body) {
  if (dtype == Dtype::kBFloat16) return body(BFloat16{});
  if (dtype == Dtype::kFloat16) return body(Float16{});
  return body(float{});
}

}  // namespace tsx
