// The default and full-range grids, bit for bit as torchsparse_ext/backends/reference defines them.
//
// A group is read twice, for its range and then to round it, and the second read hits L1: memory
// sees one pass, mask included. Memory is the bound, so multiplying by a reciprocal (which would
// change some codes) or fitting several groups at once gains under 10%.
#include <cmath>
#include <limits>

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

template <class T>
struct Group {
  const T* x;
  const uint8_t* mask;  // or null
  int64_t size;

  TSX_INLINE Floats masked(Floats value, int64_t at, int64_t count) const {
    return mask ? (load_bytes(mask + at, count) != 0 ? value : Floats{}) : value;
  }
  TSX_INLINE Floats read(int64_t at, int64_t count) const {
    return masked(load_floats(x + at, count), at, count);
  }
};

// The next bfloat16 at or above a scale, short of infinity.
TSX_INLINE float round_scale_up(float scale) {
  const uint32_t bits = (bit_cast<uint32_t>(scale) + 0xffff) & 0xffff0000;
  return bit_cast<float>(std::min(bits, bit_cast<uint32_t>(largest(BFloat16{}))));
}

// A grid maps weights to whole `levels`; level * scale is the result and level + zero the code.
// Ranges are taken on the bits, where NaN is larger than infinity and cannot get lost.

struct UniformGrid {
  float scale, zero, lowest, highest;

  TSX_INLINE Floats levels(Floats value) const {
    const Floats ratio = value / (std::abs(scale) > 0 ? scale : 1.0f);
    return round_even(min(max(ratio, splat(lowest)), splat(highest)));
  }
};

template <class T>
TSX_INLINE int32_t widest_bits(const Group<T>& group) {
  Ints widest{};
  for_each_vector(group.size, [&](int64_t at, int64_t count) TSX_LAMBDA {
    widest = max(widest, Ints(magnitude(group.read(at, count))));
  });
  return reduce_max(widest);
}

struct FitSymmetric {
  int bits;

  template <class T>
  TSX_INLINE UniformGrid operator()(const Group<T>& group) const {
    const int32_t range = widest_bits(group);
    const float top = (1 << (bits - 1)) - 1;
    const float scale = range < kInfinityBits ? round_scale_up(bit_cast<float>(range) / top) : kNaN;
    return {scale, top + 1, -top, top};
  }
};

// The extremes of a group, and of zero.
struct Range {
  float low, high;

  template <class T>
  TSX_INLINE explicit Range(const Group<T>& group) {
    // As signed integers the largest positive float wins; as unsigned, the most negative one.
    Ints positive{};
    Words negative = Words(splat(-0.0f));
    for_each_vector(group.size, [&](int64_t at, int64_t count) TSX_LAMBDA {
      const Floats value = group.read(at, count);
      positive = max(positive, Ints(value));
      negative = max(negative, Words(value));
    });
    low = bit_cast<float>(reduce_max(negative)), high = bit_cast<float>(reduce_max(positive));
  }
};

struct FitAsymmetric {
  int bits;

  template <class T>
  TSX_INLINE UniformGrid operator()(const Group<T>& group) const {
    const auto [low, high] = Range(group);
    if (!std::isfinite(high) || !std::isfinite(low)) return {kNaN, 0, 0, 0};
    const float top = (1 << bits) - 1;
    const float step = std::isinf(high - low) ? high / top - low / top : (high - low) / top;
    const float scale = round_scale_up(std::abs(step));
    const float zero = std::min(round_even(-low / (scale > 0 ? scale : 1.0f)), top);
    return {scale, zero, -zero, top - zero};
  }
};

// A signed scale gives the lowest level to the first weight of the largest magnitude.
struct FitFullRange {
  int bits;
  bool fits_float16;

  template <class T>
  TSX_INLINE UniformGrid operator()(const Group<T>& group) const {
    const auto [low, high] = Range(group);
    if (!std::isfinite(high) || !std::isfinite(low)) return {kNaN, 0, 0, 0};
    const float half = 1 << (bits - 1);
    float extreme = high + low < 0 ? low : high;
    if (high + low == 0 && high > 0) extreme = first_of_magnitude(group, high);
    return {round_scale(extreme / -half), half, -half, half - 1};
  }

  template <class T>
  static float first_of_magnitude(const Group<T>& group, float size) {
    int64_t at = 0;
    while (std::abs(group.read(at, 1)[0]) != size) ++at;
    return group.read(at, 1)[0];
  }

  // Float16 holds the bfloat16 values that are multiples of 2^-24, up to 65280.
  TSX_INLINE float round_scale(float scale) const {
    if (!fits_float16) return nearest_bfloat16(scale);
    scale = nearest_bfloat16(std::clamp(scale, -65280.0f, 65280.0f));
    return std::abs(scale) < 0x1p-16f ? round_even(scale * 0x1p24f) * 0x1p-24f : scale;
  }

  TSX_INLINE static float nearest_bfloat16(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return bit_cast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000) + 0.0f;  // no -0
  }
};

// A range that was fixed in training. A NaN in the group must still reach the result.
struct FitFixed {
  GridParams params;

  template <class T>
  TSX_INLINE UniformGrid operator()(const Group<T>& group) const {
    const float top = (1 << params.bits) - 1, zero = params.zero_point;
    const float scale = widest_bits(group) > kInfinityBits ? kNaN : params.scale;
    return {scale, zero, params.symmetric - zero, top - zero};
  }
};

// Ternary and binary: the sign of each weight whose magnitude is above `cutoff`.
struct SignGrid {
  float scale, zero, cutoff;

  TSX_INLINE Floats levels(Floats value) const {
    return value > cutoff ? splat(1.0f) : value < -cutoff ? splat(-1.0f) : Floats{};
  }
};

struct FitSigns {
  int bits;

  // The mean magnitude of the kept weights that are not at or below `cutoff`. Summing in double
  // makes the order of the additions, and so the vector width, all but irrelevant.
  template <class T>
  static float mean_above(const Group<T>& group, float cutoff) {
    using Doubles = double __attribute__((vector_size(8 * kLanes)));
    Doubles sums{};
    Ints counts{};
    for_each_vector(group.size, [&](int64_t at, int64_t count) TSX_LAMBDA {
      const Floats value = magnitude(group.read(at, count));
      const Ints present = lane_numbers() < int32_t(count);
      const Ints counted = Ints(group.masked(Floats(present), at, count)) & ~(value <= cutoff);
      sums += __builtin_convertvector(Floats(Ints(value) & counted), Doubles);
      counts -= counted;
    });
    double sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    return float(sum / std::max(reduce_add(counts), 1));
  }

  template <class T>
  TSX_INLINE SignGrid operator()(const Group<T>& group) const {
    const float mean = mean_above(group, -1.0f);
    if (!std::isfinite(mean)) return {kNaN, 2, 0};
    if (bits == 1) return {round_scale_up(mean), 2, 0};
    return {round_scale_up(mean_above(group, 0.7f * mean)), 2, 0.7f * mean};
  }
};

// Calls body with the function that fits a grid of these parameters to a group.
template <class Body>
void with_fit(const GridParams& params, const Body& body) {
  if (params.scale > 0) return body(FitFixed{params});
  if (!params.symmetric) return body(FitAsymmetric{params.bits});
  if (params.bits <= 2) return body(FitSigns{params.bits});
  body(FitSymmetric{params.bits});
}

template <class T, class Grid>
TSX_INLINE void write_codes(const Group<T> group, const Grid grid, uint8_t* codes) {
  for_each_vector(group.size, [&](int64_t at, int64_t count) TSX_LAMBDA {
    prefetch_ahead(group.x + at, 1);
    const Floats code = grid.levels(group.read(at, count)) + grid.zero;
    store_bytes(codes + at, __builtin_convertvector(code, Ints), count);
  });
}

template <class T, class Grid>
TSX_INLINE void write_values(const Group<T> group, const Grid grid, T* out) {
  const auto write = [&](const auto& finish) TSX_LAMBDA {
    for_each_vector(group.size, [&](int64_t at, int64_t count) TSX_LAMBDA {
      prefetch_ahead(group.x + at, 1);
      prefetch_ahead(out + at, 1);
      const Floats value = grid.levels(group.read(at, count)) * grid.scale;
      store_floats(out + at, finish(value, at, count), count);
    });
  };
  // Only a scale that is huge or NaN needs saturating, or masking a second time.
  if (std::abs(grid.scale) < largest(T{}) / 256)
    return write([](Floats value, auto...) { return value; });
  write([&](Floats value, int64_t at, int64_t count) {
    return group.masked(saturate<T>(value), at, count);
  });
}

// Calls emit(group, its grid, its first element's index, its own index) for every group.
template <class T, class Fit, class Emit>
void for_each_group(const T* x, const uint8_t* mask, int64_t rows, int64_t cols, int64_t group_size,
                    int threads, const Fit fit, const Emit& emit) {
  const int64_t groups = ceil_div(cols, group_size);
  parallel_for(rows * groups, threads_for(rows * cols, threads), [=](int64_t begin, int64_t end) {
    int64_t column = begin % groups * group_size;
    int64_t start = begin / groups * cols + column;
    for (int64_t index = begin; index < end; ++index) {
      const int64_t size = std::min(group_size, cols - column);
      const Group<T> group{x + start, mask ? mask + start : nullptr, size};
      if (mask) prefetch_ahead(group.mask, std::min<int64_t>(size, 512));
      emit(group, fit(group), start, index);
      start += size;
      column = column + size < cols ? column + size : 0;
    }
  });
}

// A matrix that is rounded in groups along its rows.
struct Grouped {
  const void* x;
  Dtype dtype;
  const uint8_t* mask;  // or null
  int64_t rows, cols, group_size;
  int threads;

  template <class Fit>
  void round(const Fit fit, void* out) const {
    with_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      const auto emit = [out](const Group<T> group, auto grid, int64_t start, int64_t)
                            TSX_LAMBDA { write_values(group, grid, static_cast<T*>(out) + start); };
      for_each_group(static_cast<const T*>(x), mask, rows, cols, group_size, threads, fit, emit);
    });
  }

  template <class Fit>
  void encode(const Fit fit, uint8_t* codes, BFloat16* scales, uint8_t* zero_points) const {
    with_dtype(dtype, [&](auto type) {
      using T = decltype(type);
      const auto emit = [=](const Group<T> group, auto grid, int64_t start, int64_t index) {
        scales[index].bits = bit_cast<uint32_t>(grid.scale) >> 16;
        if (zero_points) zero_points[index] = uint8_t(grid.zero);
        write_codes(group, grid, codes + start);
      };
      for_each_group(static_cast<const T*>(x), mask, rows, cols, group_size, threads, fit, emit);
    });
  }
};

}  // namespace

void fake_quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows, int64_t cols,
                   int64_t group_size, const GridParams& params, void* out, int threads) {
  const Grouped matrix{x, dtype, mask, rows, cols, group_size, threads};
  with_fit(params, [&](auto fit) { matrix.round(fit, out); });
}

void quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows, int64_t cols,
              int64_t group_size, const GridParams& params, uint8_t* codes, BFloat16* scales,
              uint8_t* zero_points, int threads) {
  const Grouped matrix{x, dtype, mask, rows, cols, group_size, threads};
  with_fit(params, [&](auto fit) { matrix.encode(fit, codes, scales, zero_points); });
}

void full_range_fake_quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows,
                              int64_t cols, int64_t group_size, int bits, bool fits_float16,
                              void* out, int threads) {
  const Grouped matrix{x, dtype, mask, rows, cols, group_size, threads};
  matrix.round(FitFullRange{bits, fits_float16}, out);
}

void full_range_quantize(const void* x, Dtype dtype, const uint8_t* mask, int64_t rows,
                         int64_t cols, int64_t group_size, int bits, bool fits_float16,
                         uint8_t* codes, BFloat16* scales, int threads) {
  const Grouped matrix{x, dtype, mask, rows, cols, group_size, threads};
  matrix.encode(FitFullRange{bits, fits_float16}, codes, scales, nullptr);
}

}  // namespace tsx::cpu::TSX_ISA
