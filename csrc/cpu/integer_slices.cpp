// y[M, N] = quantized(x)[M, K] * weight[N, K]^T, for codes in paired slices, in integers.
//
// The lanes are tokens, as in slices_linear.cpp, but a column of them is a quarter of the size, and
// two non-zeros go into each multiplication (slices_methods.h). A run, which is the entries of one
// row in one tile, is summed exactly. Only its product with the weight's scale is float:
//
//     sums[row] += scale * sum((code - zero point) * level)        then times the token's scale
//
// The weight stays as it is packed. Each slice is decoded into L1 just before it is used, and that
// is also where a run that could overflow is found and cut in two.
//
// The inner loop is bound by how many instructions the processor can issue. Prefetching the sums or
// the next tile of x adds to those, and costs 3% (Zen 3).
#include "product_kernel.h"
#include "slices_methods.h"
#include "token_grids.h"

namespace tsx::cpu::TSX_ISA {
namespace {

template <class Method>
constexpr int column_bytes(int units) {
  return ceil_div(units, Method::kUnitsInVector) * kVectorBytes;
}

// ---- Decoding -----------------------------------------------------------------------------------

// Some pairs of steps of a slice, as the inner loop reads them. A vector of 16 lanes decodes two
// pairs at once, one of 4 lanes half of one.
struct DecodedRuns {
  static constexpr int kMostPairs = kWideTileColumns / 2 + 1;

  alignas(64) uint32_t weights[kMostPairs][kSliceRows];
  alignas(64) uint16_t offsets[kMostPairs][2][kSliceRows];  // of the columns, in bytes
  alignas(64) uint32_t totals[kChunk];  // the sum of each row's levels, in both halves of a word
};

// Decodes `pairs` from `entry` on. Returns false if the sum of any row's run could overflow.
template <class Method, uint16_t kColumnBytes>
TSX_INLINE bool decode_runs(const SlicesView& weight, int64_t slice, int64_t entry, int64_t pairs,
                            DecodedRuns& runs) {
  constexpr int kPairBytes = 2 * step_bytes<typename Method::Code>();
  Shorts excess{};
  unroll<kChunkVectors>([&](auto part) TSX_LAMBDA {
    constexpr int kLane = part * kLanes;
    const uint8_t* const columns = weight.columns + entry + 2 * kLane;
    const uint8_t* const values = weight.values + (entry + kLane) * kPairBytes / kPairEntries;
    const Words zero_points = Words(load_zero_points(weight, slice * kSliceRows + kLane));
    Shorts total{}, size{};
    for (int64_t pair = 0; pair < pairs; pair += kChunkSteps) {
      const uint8_t* const steps = values + pair * kPairBytes;
      Words levels = Method::decode(repeat_bytes(steps, steps + kPairBytes), zero_points);
      if (kChunkSteps > 1 && pair + 1 == pairs) levels &= Words(lane_numbers() < kSliceRows);
      if constexpr (Method::kLargestTotal > 0) {
        total = add_byte_pairs(total, Chars(levels));
        size = add_byte_pairs(size, max(Chars(levels), -Chars(levels)));
      }
      store(runs.weights[pair] + kLane, levels);
      store(runs.offsets[pair][part], load_bytes_as_shorts(columns + pair * kPairEntries) *
                                          (UnsignedShorts{} + uint16_t(kColumnBytes)));
    }
    total = sum_steps(total);
    store(runs.totals + kLane, total);
    // The sum is twice the larger of the totals of the positive and of the negative levels.
    excess |= sum_steps(size) + max(total, -total) > int16_t(2 * Method::kLargestTotal);
  });
  return !Method::kLargestTotal || !true_lanes(Ints(excess));
}

// ---- Multiplying --------------------------------------------------------------------------------

// What the runs of one slice are multiplied by, and added to.
struct SliceOperands {
  const char* x;  // the tile's columns
  const Shorts* zero_terms;
  const uint8_t* rows;
  const float* scales;
  float* sums;
};

// Multiplies the runs of kRows rows from `first` on. All are equally long, so there is one exit.
// A row's first run writes its sums, and the others add to them.
template <class Method, int kUnits, int kRows>
TSX_INLINE void multiply_runs(const DecodedRuns& runs, int64_t pairs, int64_t first,
                              const SliceOperands slice, bool is_first_run) {
  constexpr int kWidth = kUnits * kUnitTokens, kSums = kUnits * Method::kSumsInUnit;
  typename Method::Sum sums[kRows][kSums];
  unroll<kRows>([&](auto r) TSX_LAMBDA {
    const Words total = Words(splat(int32_t(runs.totals[first + r])));
    unroll<kSums>([&](auto i) TSX_LAMBDA {
      sums[r][i] = Method::start(slice.zero_terms[i / Method::kSumsInUnit], total);
    });
  });
  const uint32_t* weights = runs.weights[0] + first;
  const uint16_t* offsets = runs.offsets[0][0] + first;
  for (const uint32_t* const end = weights + pairs * kSliceRows; weights != end;
       weights += kSliceRows, offsets += kPairEntries) {
    unroll<kRows>([&](auto r) TSX_LAMBDA {
      const size_t left = offsets[r], right = offsets[kSliceRows + r];
      unroll<ceil_div(kSums, 2)>([&](auto v) TSX_LAMBDA {
        constexpr int kNow = std::min(2, kSums - 2 * v);
        Chars a = load<Chars>(slice.x + left + v * kVectorBytes);
        Chars b = load<Chars>(slice.x + right + v * kVectorBytes);
        if constexpr (kNow > 1) keep_in_register(a), keep_in_register(b);
        Method::template add<kNow>(sums[r] + 2 * v, a, b, weights + r);
      });
    });
  }
  unroll<kRows * kSums>([&](auto i) TSX_LAMBDA { keep_in_register(sums[i / kSums][i % kSums]); });
  const auto write = [&](bool adds) TSX_LAMBDA {
    unroll<kRows>([&](auto r) TSX_LAMBDA {
      float* const target = slice.sums + int64_t{slice.rows[first + r]} * kWidth;
      const Floats scale = splat(slice.scales[first + r]);
      unroll<2 * kUnits>([&](auto v) TSX_LAMBDA {
        const Ints exact = Method::template widen<v % 2>(sums[r] + v / 2 * Method::kSumsInUnit);
        const Floats value = scale * to_floats(exact);
        store(target + v * kLanes, adds ? value + load_floats(target + v * kLanes) : value);
      });
    });
  };
  is_first_run ? write(false) : write(true);
}

template <class Method, int kUnits>
TSX_NOINLINE void multiply_band(const SlicesView& shared, int64_t band, const char* x,
                                const Shorts* zero_terms, float* sums) {
  constexpr int kColumnBytes = column_bytes<Method>(kUnits), kSums = kUnits * Method::kSumsInUnit;
  constexpr int kStepBytes = step_bytes<typename Method::Code>();
  constexpr int kRows = kSums == 1 ? 8 : kSums == 2 ? 4 : kSums <= 4 ? 2 : 1;
  const SlicesView weight = shared;
  DecodedRuns runs;
  alignas(64) float scales[kChunk];
  for (int64_t across = 0; across < weight.layout.tiles; ++across) {
    const int64_t tile = band * weight.layout.tiles + across;
    const char* const columns = x + int64_t{weight.edges[across]} * kColumnBytes;
    int64_t entry = weight.offsets[tile] * kSliceRows;
    for (int64_t slice = tile * weight.tile_slices; slice < (tile + 1) * weight.tile_slices;
         ++slice) {
      int64_t left = weight.lengths[slice];
      bool is_first_run = across == 0;  // then even an empty row must clear its sums
      if (!left && !is_first_run) break;
      prefetch_ahead(weight.columns + entry, 256);
      prefetch_ahead(weight.values + entry * kStepBytes / kSliceRows, 32 * kStepBytes);
      __builtin_prefetch(weight.rows + (slice + 32) * kSliceRows);
      __builtin_prefetch(weight.scales + (slice + 32) * kSliceRows);
      unroll<kChunkVectors>([&](auto part) TSX_LAMBDA {
        const Floats own = load_scales(weight, slice * kSliceRows + part * kLanes);
        store(scales + part * kLanes, own * (1 / Method::kWidenedBy));
      });
      const SliceOperands operands{columns, zero_terms, weight.rows + slice * kSliceRows, scales,
                                   sums};
      do {
        int64_t pairs = left;
        while (!decode_runs<Method, kColumnBytes>(weight, slice, entry, pairs, runs)) {
          pairs = (pairs + 1) / 2;
        }
#pragma GCC unroll 1
        for (int64_t first = 0; first < kSliceRows; first += kRows) {
          multiply_runs<Method, kUnits, kRows>(runs, pairs, first, operands, is_first_run);
        }
        entry += pairs * kPairEntries, left -= pairs, is_first_run = false;
      } while (left);
    }
  }
}

// ---- The kernel ---------------------------------------------------------------------------------

template <class Method>
struct QuantizedColumns : Kernel<Slices> {
  static constexpr int kMostVectors = 2 * Method::kMostUnits;
  static constexpr int kTogether = 2 * Method::kUnitsInVector;  // vectors of floats in a stored one

  const SlicesView weight{layout, product.data};
  const int units = ceil_div(tokens, kUnitTokens), stride = column_bytes<Method>(units);
  char* const columns = arena.take<char>(cols * column_bytes<Method>(max_tokens / kUnitTokens));
  Shorts* const zero_terms = arena.take<Shorts>(Method::kMostUnits);
  float* const token_scales = arena.take<float>(kMostVectors * kLanes);
  float* const transposed = arena.take<float>(cols * max_tokens);
  float* const sums = arena.take<float>(layout.band_rows * max_tokens);

  void load_input() const {
    const int vectors = ceil_div(tokens, kLanes);
    const Activations input =
        x.is_feature_major ? x : Activations{transposed, vectors * kLanes, true};
    if (!x.is_feature_major && !coded.data) to_feature_major(x, input, tokens, cols);

    TokenGrids grids[kMostVectors];
    fit_token_grids<kMostVectors>(product.input_grid, input, vectors, coded.data ? 0 : cols, grids);
    for (int v = 0; v < vectors; ++v) store(token_scales + v * kLanes, grids[v].scale);
    Shorts zeros[Method::kMostUnits] = {};
    for (int unit = 0; unit < units; ++unit) {
      const Floats upper = 2 * unit + 1 < vectors ? grids[2 * unit + 1].zero : Floats{};
      zeros[unit] = narrow(round_to_ints(grids[2 * unit].zero), round_to_ints(upper));
      zero_terms[unit] = Method::zero_term(zeros[unit]);
    }
    // The last columns come first, as they are the ones that are still in cache.
    constexpr int64_t kStretch = 16;
    for (int64_t end = cols; end > 0; end -= kStretch) {
      for (int v = 0; v < vectors; v += kTogether) {
        with_constant<kTogether>(std::min(kTogether, vectors - v), [&](auto kVectors) TSX_LAMBDA {
          const int64_t begin = std::max<int64_t>(end - kStretch, 0);
          char* const target = columns + v / kTogether * kVectorBytes;
          if (coded.data) {
            return gather_columns<kVectors>({coded.data + v * kLanes, coded.offsets}, grids[v],
                                            zeros + v / 2, begin, end, target, stride);
          }
          quantize_columns<kVectors>(input.from(v * kLanes, 0), grids + v, zeros + v / 2, begin,
                                     end, target, stride);
        });
      }
    }
  }

  Activations multiply(int64_t band) const {
    with_constant<Method::kMostUnits>(units, [&](auto kUnits) {
      multiply_band<Method, kUnits>(weight, band, columns, zero_terms, sums);
    });
    return {sums, units * kUnitTokens, true};
  }

  // Writes one vector of each of the columns [begin, end), from kVectors of tokens.
  template <int kVectors>
  static TSX_INLINE void quantize_columns(const Activations x, const TokenGrids* __restrict grids,
                                          const Shorts* __restrict zeros, int64_t begin,
                                          int64_t end, char* __restrict target, int64_t stride) {
    for (int64_t column = begin; column < end; ++column) {
      const float* const source = static_cast<const float*>(x.data) + column * x.stride;
      Ints levels[4] = {};
      unroll<kVectors>([&](auto v) TSX_LAMBDA {
        if (v * kLanes % 16 == 0) __builtin_prefetch(source - 16 * x.stride + v * kLanes);
        levels[v] = round_to_ints(grids[v].ratio(load_floats(source + v * kLanes)));
      });
      store_levels(levels, zeros, target + column * stride);
    }
  }

  // The same, from codes that are all on one grid.
  template <int kVectors>
  static TSX_INLINE void gather_columns(const CodedInput x, const TokenGrids& grid,
                                        const Shorts* __restrict zeros, int64_t begin, int64_t end,
                                        char* __restrict target, int64_t stride) {
    const Ints zero = round_to_ints(grid.zero);
    for (int64_t column = begin; column < end; ++column) {
      const uint8_t* const source = x.data + x.offsets[column];
      Ints levels[4] = {};
      unroll<kVectors>([&](auto v)
                           TSX_LAMBDA { levels[v] = load_bytes(source + v * kLanes) - zero; });
      store_levels(levels, zeros, target + column * stride);
    }
  }

  static TSX_INLINE void store_levels(const Ints (&levels)[4], const Shorts* zeros, char* target) {
    const Shorts narrowed[] = {narrow(levels[0], levels[1]), narrow(levels[2], levels[3])};
    store(target, Method::store_tokens(narrowed, zeros));
  }
};

}  // namespace

Product integer_product(const Slices& layout, const GridParams& input_grid, const uint8_t* data,
                        int64_t tokens) {
  const SlicesView weight{layout, data};
  const int64_t work = (weight.values - weight.columns) * ceil_div(tokens, kUnitTokens);
  const auto make = [&](auto method) {
    using Method = decltype(method);
    return make_product<QuantizedColumns<Method>>({&layout.encoding, data, work, input_grid},
                                                  tokens, Method::kMostUnits * kUnitTokens,
                                                  kUnitTokens, layout.band_rows);
  };
  if (layout.encoding.code_bits == 8) return make(ShortPairs{});
  return tokens > 1 ? make(BytePairs{})
                    : one_token_product({&layout.encoding, data, work, input_grid});
}

}  // namespace tsx::cpu::TSX_ISA
