// The last step of every product: bias, activation, scales and residual, in one pass over the sums.
#include "elementwise.h"
#include "products.h"

namespace tsx::cpu::TSX_ISA {
namespace {

TSX_INLINE void put(Epilogue::Store how, float* target, Floats value, int64_t count) {
  if (how == Epilogue::kAdd) value += load_floats(target, count);
  if (how == Epilogue::kMultiply) value *= load_floats(target, count);
  store_floats(target, value, count);
}

template <class Function>
void apply_by_feature(const Epilogue epilogue, const Function activate, const Activations sums,
                      const float* token_scales, const Activations y, int64_t tokens,
                      int64_t first_row, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* const source = static_cast<const float*>(sums.data) + row * sums.stride;
    float* const target = static_cast<float*>(y.data) + row * y.stride;
    const Floats bias = splat_entry(epilogue.bias, first_row + row, 0);
    const Floats scale = splat_entry(epilogue.scales, first_row + row, 1);
    for (int64_t at = 0; at < tokens; at += kLanes) {
      __builtin_prefetch(target + 4 * y.stride + at);
      const Floats token_scale = token_scales ? load_floats(token_scales + at) : splat(1.0f);
      const Floats value = activate(load_floats(source + at) * token_scale + bias);
      put(epilogue.store, target + at, epilogue.scales.data ? value * scale : value, kLanes);
    }
  }
}

template <class Function>
void apply_by_token(const Epilogue epilogue, const Function activate, const Activations sums,
                    const Activations y, int64_t tokens, int64_t first_row, int64_t rows) {
  for (int64_t at = 0; at < rows; at += kLanes) {
    const int64_t count = rows - at;
    const Floats bias = load_entries(epilogue.bias, first_row + at, count, 0);
    const Floats scale = load_entries(epilogue.scales, first_row + at, count, 1);
    for (int64_t token = 0; token < tokens; ++token) {
      const float* const source = static_cast<const float*>(sums.data) + token * sums.stride;
      put(epilogue.store, static_cast<float*>(y.data) + token * y.stride + at,
          activate(load_floats(source + at, count) + bias) * scale, count);
    }
  }
}

}  // namespace

void apply_epilogue(const Epilogue& epilogue, const Activations sums, const float* token_scales,
                    const Activations y, int64_t tokens, int64_t first_row, int64_t rows) {
  with_activation(epilogue.activation, [&](auto activate) {
    if (y.is_feature_major) {
      apply_by_feature(epilogue, activate, sums, token_scales, y, tokens, first_row, rows);
    } else {
      apply_by_token(epilogue, activate, sums, y, tokens, first_row, rows);
    }
  });
}

}  // namespace tsx::cpu::TSX_ISA
