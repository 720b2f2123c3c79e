// Exponentials and activation functions, lane by lane, and the reading of parameters. NaN stays
// NaN.
#pragma once

#include "blocks.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

constexpr float kLog2OfE = 1.44269504f;

// first + x * (second + x * ...)
template <class... Rest>
TSX_INLINE Floats polynomial([[maybe_unused]] Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return first + x * polynomial(x, rest...);
  }
}

// 2^x for x <= 127, to a relative error of 2e-7. From -127 down it is exactly zero.
TSX_INLINE Floats exp2(Floats x) {
  x = max(splat(-127.0f), x);
  const Floats biased = x + (kRounder + 127);  // its low bits are the result's exponent field
  const Floats fraction = x - (biased - (kRounder + 127));
  return Floats(Words(biased) << 23) * polynomial(fraction, 1.0f, 0.693146977f, 0.240222419f,
                                                  0.0555073388f, 0.00967152355f, 0.0013264713f);
}

// x * sigmoid(argument)
TSX_INLINE Floats times_sigmoid(Floats x, Floats argument) {
  return x / (1 + exp2(min(splat(127.0f), argument * -kLog2OfE)));
}

// To an absolute error of 2e-7, and near zero to a relative one.
TSX_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats series =
      x * polynomial(square, 1.0f, -1 / 3.0f, 2 / 15.0f, -17 / 315.0f, 62 / 2835.0f);
  return square < 0.0625f ? series : times_sigmoid(splat(2.0f), 2 * x) - 1;
}

// GELU is relu(x) - |x| * Q(|x|), where Q is the tail of the normal distribution. The 16th root of
// Q is smooth enough for a short minimax polynomial, and four squarings are cheaper than an
// exponential. The result is within 1.1e-6 of the exact one.
TSX_INLINE Floats gelu(Floats x) {
  const Floats size = min(magnitude(x), splat(5.5f));
  Floats tail = polynomial(size, 0.957603649f, -0.0477659797f, -0.0177958861f, -0.00137145912f,
                           0.00068293157f, -4.42712241e-05f);
  unroll<4>([&](auto) TSX_LAMBDA { tail *= tail; });
  return max(Floats{}, x) - size * tail;
}

// Calls body with the activation as a function of a vector.
template <class Body>
TSX_INLINE void with_activation(Activation activation, const Body& body) {
  switch (activation) {
    case Activation::kNone:
      return body([](Floats x) TSX_LAMBDA { return x; });
    case Activation::kRelu:
      return body([](Floats x) TSX_LAMBDA { return max(Floats{}, x); });
    case Activation::kGelu:
      return body([](Floats x) TSX_LAMBDA { return gelu(x); });
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return body([](Floats x) TSX_LAMBDA {
        return times_sigmoid(x, x * polynomial(x * x, 1.59576912f, 1.59576912f * 0.044715f));
      });
    case Activation::kQuickGelu:
      return body([](Floats x) TSX_LAMBDA { return times_sigmoid(x, 1.702f * x); });
    case Activation::kSilu:
      return body([](Floats x) TSX_LAMBDA { return times_sigmoid(x, x); });
  }
}

// The next `count` entries of a parameter (at most a vector of them), or `absent` if it has none.
TSX_INLINE Floats load_entries(const Vector vector, int64_t index, int64_t count, float absent) {
  if (!vector.data) return splat(absent);
  return with_dtype(vector.dtype, [&](auto type) TSX_LAMBDA {
    return load_floats(static_cast<const decltype(type)*>(vector.data) + index, count);
  });
}

// One entry of a parameter, in every lane.
TSX_INLINE Floats splat_entry(const Vector vector, int64_t index, float absent) {
  if (!vector.data) return splat(absent);
  if (vector.dtype == Dtype::kFloat32) return splat(static_cast<const float*>(vector.data)[index]);
  return splat(load_entries(vector, index, 1, absent)[0]);
}

}  // namespace tsx::cpu::TSX_ISA
