// y[M, N] = quantized(x)[M, K] * weight[N, K]^T, for codes in sorted slices, in integers.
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
// The inner loop is bound by the vector ports from 64 tokens up, and by its loads below that.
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

// Some steps of a slice as pairs of entries: the first half of the steps, beside the second half.
struct DecodedRuns {
  static constexpr int kMostWords = kTileColumns / 2 * kSliceRows + kChunk;

  alignas(64) uint32_t weights[kMostWords];
  alignas(64) uint16_t offsets[kMostWords][2];  // of the two columns, in bytes
  alignas(64) uint32_t totals[kChunk];          // the sum of each row's levels, in both halves
  alignas(64) float scales[kChunk];
  int64_t pairs;
};

// Each word's two halves and, with 16 lanes, the two words of the same row, added together.
TSX_INLINE Shorts sum_by_row(Shorts value) {
  Words words = Words(value);
  if constexpr (kChunkSteps > 1) {
    words = Words(value + Shorts(shuffle<Exchange<kChunk / 2>>(words, words)));
  }
  return Shorts(words) + Shorts(words << 16 | words >> 16);
}

// Decodes `steps` from `entry` on. Returns false if the sum of any row's run could overflow.
template <class Method>
TSX_INLINE bool decode_runs(const SlicesView& weight, int64_t slice, int64_t entry, int steps,
                            uint16_t column_bytes, DecodedRuns& runs) {
  using Code = typename Method::Code;
  constexpr int kStepBytes = step_bytes<Code>();
  const int pairs = (steps + 1) / 2;
  Ints worst{};
  unroll<kChunkVectors>([&](auto part) TSX_LAMBDA {
    const int64_t lane = part * kLanes;
    const uint8_t* const columns = weight.columns + entry + lane;
    const uint8_t* const values = weight.values + (entry + lane) * kStepBytes / kSliceRows;
    const Ints zero_points = load_zero_points(weight, slice * kSliceRows + lane);
    const Shorts zeros = Shorts(zero_points | zero_points << 16);
    Shorts total{}, size{};
    const auto decode = [&](int64_t pair, Shorts present) TSX_LAMBDA {
      const Ints codes = load_codes<Code>(values + pair * kStepBytes) |
                         load_codes<Code>(values + (pair + pairs) * kStepBytes) << 16;
      const Ints both = load_bytes(columns + pair * kSliceRows) |
                        load_bytes(columns + (pair + pairs) * kSliceRows) << 16;
      const Shorts levels = (Shorts(codes) - zeros) & present;
      total += levels, size += max(levels, -levels);
      store(runs.weights + pair * kSliceRows + lane, Method::store_weights(levels));
      store(runs.offsets + pair * kSliceRows + lane,
            UnsignedShorts(Shorts(both) & present) * column_bytes);
    };
    int64_t pair = 0;
    for (; pair + kChunkSteps < pairs; pair += kChunkSteps) decode(pair, ~Shorts{});
    // The last chunk may reach into whatever follows the run.
    const Ints own = lane_numbers() / kSliceRows + int32_t(pair);
    decode(pair, Shorts(((own < pairs) & 0xffff) | ((own < steps - pairs) & ~0xffff)));

    total = sum_by_row(total);
    store(runs.totals + lane, total);
    store(runs.scales + lane,
          load_scales(weight, slice * kSliceRows + lane) * (1 / Method::kWidenedBy));
    // Twice the larger of the sums of the positive and of the negative levels.
    worst = max(worst, Ints(sum_by_row(size) + max(total, -total)) & 0xffff);
  });
  runs.pairs = pairs;
  return !Method::kLargestTotal || reduce_max(worst) <= 2 * Method::kLargestTotal;
}

// ---- Multiplying --------------------------------------------------------------------------------

// One tile's columns, and the sums of its band. `earlier` is those sums, or zeros with no stride.
struct Tile {
  const char* x;
  const Shorts* zero_terms;
  float* sums;
  const float* earlier;
  int64_t earlier_stride;
};

// Multiplies the runs of kRows rows from `first` on. All are equally long, so there is one exit.
template <class Method, int kUnits, int kRows>
TSX_INLINE void multiply_runs(const DecodedRuns& runs, const uint8_t* rows, int first,
                              const Tile tile) {
  constexpr int kWidth = kUnits * kUnitTokens, kSums = kUnits * Method::kSumsInUnit;
  typename Method::Sum sums[kRows][kSums];
  unroll<kRows>([&](auto r) TSX_LAMBDA {
    // The rows come in no order that the hardware could foresee, and their sums are in L2.
    const float* const own = tile.sums + rows[first + r] * kWidth;
    for (int at = 0; at < kWidth && kWidth > 16; at += 16) __builtin_prefetch(own + at);
    const Words total = Words(splat(int32_t(runs.totals[first + r])));
    unroll<kSums>([&](auto i) TSX_LAMBDA {
      sums[r][i] = Method::start(tile.zero_terms[i / Method::kSumsInUnit], total);
    });
  });
  int64_t at = first;
  do {
    unroll<kRows>([&](auto r) TSX_LAMBDA {
      const char* const left = tile.x + runs.offsets[at + r][0];
      const char* const right = tile.x + runs.offsets[at + r][1];
      unroll<ceil_div(kSums, 2)>([&](auto v) TSX_LAMBDA {
        constexpr int kNow = std::min(2, kSums - 2 * v);
        Chars a = load<Chars>(left + v * kVectorBytes), b = load<Chars>(right + v * kVectorBytes);
        if constexpr (kNow > 1) keep_in_register(a), keep_in_register(b);
        Method::template add<kNow>(sums[r] + 2 * v, a, b, runs.weights + at + r);
      });
    });
    at += kSliceRows;
  } while (at < runs.pairs * kSliceRows);
  unroll<kRows>([&](auto r) TSX_LAMBDA {
    const int64_t row = rows[first + r];
    const float* const source = tile.earlier + row * tile.earlier_stride;
    float* const target = tile.sums + row * kWidth;
    const Floats scale = splat(runs.scales[first + r]);
    unroll<kSums>([&](auto i) TSX_LAMBDA { keep_in_register(sums[r][i]); });
    unroll<2 * kUnits>([&](auto v) TSX_LAMBDA {
      const Ints exact = Method::template widen<v % 2>(sums[r] + v / 2 * Method::kSumsInUnit);
      store(target + v * kLanes, load_floats(source + v * kLanes) + scale * to_floats(exact));
    });
  });
}

template <class Method, int kUnits>
TSX_NOINLINE void multiply_band(const SlicesView& shared, int64_t band, const char* x,
                                const Shorts* zero_terms, float* sums) {
  constexpr int kWidth = kUnits * kUnitTokens, kColumnBytes = column_bytes<Method>(kUnits);
  constexpr int kStepBytes = step_bytes<typename Method::Code>();
  constexpr int kSums = kUnits * Method::kSumsInUnit;
  constexpr int kRows = kSums == 1 ? 8 : kSums == 2 ? 4 : kSums <= 4 ? 2 : 1;
  constexpr int kShare = kTileColumns * kColumnBytes / (kBandRows / kSliceRows);
  alignas(64) static constexpr float kZeros[kWidth] = {};
  const SlicesView weight = shared;
  DecodedRuns runs;
  for (int64_t across = 0; across < weight.layout.tiles; ++across) {
    const int64_t tile = band * weight.layout.tiles + across;
    const char* const columns = x + int64_t{weight.edges[across]} * kColumnBytes;
    int64_t entry = weight.offsets[tile] * kSliceRows;
    for (int64_t place = 0; place < weight.tile_slices; ++place) {
      const int64_t slice = tile * weight.tile_slices + place;
      const uint8_t* const rows = weight.rows + slice * kSliceRows;
      int left = weight.lengths[slice];
      if (!left && across) break;  // in the first tile, even an empty row must clear its sums
      prefetch_ahead(weight.columns + entry, 192);
      prefetch_ahead(weight.values + entry / kSliceRows * kStepBytes, 24 * kStepBytes);
      __builtin_prefetch(rows + 32 * kSliceRows);
      __builtin_prefetch(weight.scales + (slice + 32) * kSliceRows);
      for (int at = 0; at < kShare; at += 64) {  // this slice's share of the next tile of x
        __builtin_prefetch(columns + kTileColumns * kColumnBytes + place * kShare + at, 0, kL2);
      }
      Tile operands{columns, zero_terms, sums, across ? sums : kZeros, across ? kWidth : 0};
      do {
        int steps = left;
        while (!decode_runs<Method>(weight, slice, entry, steps, kColumnBytes, runs)) {
          steps = (steps + 1) / 2;
        }
#pragma GCC unroll 1
        for (int first = 0; first < kSliceRows; first += kRows) {
          multiply_runs<Method, kUnits, kRows>(runs, rows, first, operands);
        }
        operands.earlier = sums, operands.earlier_stride = kWidth;
        entry += steps * kSliceRows, left -= steps;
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
    if (!x.is_feature_major) to_feature_major(x, input, tokens, cols);

    TokenGrids grids[kMostVectors];
    fit_token_grids<kMostVectors>(product.input_grid, input, vectors, cols, grids);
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
          quantize_columns<kVectors>(input.from(v * kLanes, 0), grids + v, zeros + v / 2,
                                     std::max<int64_t>(end - kStretch, 0), end,
                                     columns + v / kTogether * kVectorBytes, stride);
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
      const Shorts narrowed[] = {narrow(levels[0], levels[1]), narrow(levels[2], levels[3])};
      store(target + column * stride, Method::store_tokens(narrowed, zeros));
    }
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
  return layout.encoding.code_bits == 4 ? make(BytePairs{}) : make(ShortPairs{});
}

void integer_slices_linear(const Slices& layout, const GridParams& input_grid, const uint8_t* data,
                           const void* x, const void* bias, Dtype dtype, int64_t tokens, void* y,
                           int threads) {
  if (tokens > 1 && has_integer_product(layout, input_grid)) {
    const Product product = integer_product(layout, input_grid, data, tokens);
    return run_on_threads(product, x, bias, dtype, tokens, y, threads);
  }
  const int64_t cols = layout.encoding.cols;
  const Scratch quantized(tokens * cols * itemsize(dtype));
  fake_quantize(x, dtype, nullptr, tokens, cols, cols, input_grid, quantized.data(), threads);
  slices_linear(layout, data, quantized.data(), bias, dtype, tokens, y, threads);
}

}  // namespace tsx::cpu::TSX_ISA
