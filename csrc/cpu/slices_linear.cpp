// y[M, N] = x[M, K] * weight[N, K]^T + bias, for a weight in sorted slices, accumulated in float.
//
// Many tokens: the lanes are tokens. A batch of tokens is held feature-major, so that a non-zero
// costs one broadcast and a few multiply-adds straight from L1:
//
//                  tokens                                   tokens
//               +----------+                             +----------+
//     x^T tile  | column c |  * weight[r, c]   adds to   |  row r   |  sums of one band
//   128 columns +----------+                             +----------+  (up to 256 rows)
//
// Every multiply-add needs its own load, so the bound is the load ports, not the arithmetic or the
// size of the weight: precomputing addresses or prefetching the sums gains nothing. Where four rows
// share their columns, one load serves all four.
//
// Up to four tokens: each 128 bits of a vector are the four tokens of one row.
//
// One token: the lanes are the 8 rows of a slice, and activations are looked up by column.
#include "slices_tokens.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// ---- Many tokens --------------------------------------------------------------------------------

struct DecodedSlice {
  const float* weights;
  const uint8_t *columns, *rows;
  int length;
  const uint8_t* values;  // as they are packed, with `value_bits` for each entry
  int value_bits;
};

// Multiplies kRows rows of a slice, from `first` on, by kVectors of a tile kWidth tokens wide.
// All rows of a slice are equally long, so the loop over steps has one exit.
template <int kRows, int kVectors, int kWidth, int kHeight>
TSX_INLINE void multiply_rows(const DecodedSlice slice, int first, const float* x, float* sums) {
  Floats sum[kRows][kVectors];
  const auto for_each_sum = [&](const auto& body) TSX_LAMBDA {
    unroll<kRows>([&](auto r) TSX_LAMBDA {
      float* const row = sums + slice.rows[first + r] * kWidth;
      unroll<kVectors>([&](auto v) TSX_LAMBDA { body(sum[r][v], row + v * kLanes); });
    });
  };
  for_each_sum([](Floats& own, const float* at) TSX_LAMBDA { own = load_floats(at); });
  int64_t entry = first;
  do {
    // With so few tokens, memory must deliver the next slice while this one is multiplied.
    if constexpr (kWidth <= 16)
      prefetch_ahead(slice.values + entry / kSliceRows * slice.value_bits, 1);
    unroll<kRows / kHeight>([&](auto block) TSX_LAMBDA {
      const float* const column = column_at<kWidth>(x, slice.columns[entry + block * kHeight]);
      Floats activations[kVectors];
      unroll<kVectors>([&](auto v) TSX_LAMBDA {
        activations[v] = load_floats(column + v * kLanes);
        if constexpr (kHeight > 1) keep_in_register(activations[v]);
      });
      unroll<kHeight>([&](auto i) TSX_LAMBDA {
        constexpr int kRow = block * kHeight + i;
        const Floats weight = kHeight == 1 ? splat_sharing_loads<kRow>(slice.weights + entry)
                                           : splat(slice.weights[entry + kRow]);
        unroll<kVectors>([&](auto v) TSX_LAMBDA { sum[kRow][v] += weight * activations[v]; });
      });
    });
    entry += kSliceRows;
  } while (entry < slice.length * kSliceRows);
  for_each_sum([](Floats own, float* at) TSX_LAMBDA { store(at, own); });
}

// As many sums as fit stay in registers, which hides the latency of a multiply-add.
template <int kVectors, int kHeight, int kDone = 0>
TSX_INLINE void multiply_slice(const DecodedSlice slice, const float* x, float* sums) {
  constexpr int kPasses = ceil_div(kVectors - kDone, kRegisters * 3 / 4 / kHeight);
  constexpr int kNow = ceil_div(kVectors - kDone, kPasses), kRows = rows_in_flight(kNow);
#pragma GCC unroll 1
  for (int first = 0; first < kSliceRows; first += kRows) {
    multiply_rows<kRows, kNow, kVectors * kLanes, kHeight>(slice, first, x + kDone * kLanes,
                                                           sums + kDone * kLanes);
  }
  if constexpr (kPasses > 1) multiply_slice<kVectors, kHeight, kDone + kNow>(slice, x, sums);
}

template <int kVectors, int kHeight>
TSX_NOINLINE void multiply_band(const Slices& layout, const SlicesView& weight, int64_t band,
                                const float* transposed, float* sums) {
  constexpr int kWidth = kVectors * kLanes;
  DecodeSlice* const decode = slice_decoder(layout);
  const Encoding& e = layout.encoding;
  const int value_bits = e.code_bits ? e.code_bits : 8 * itemsize(e.dtype);
  alignas(64) float weights[kWideTileColumns * kSliceRows + kChunk];
  std::fill_n(sums, layout.band_rows * kWidth, 0.0f);
  for (int64_t across = 0; across < layout.tiles; ++across) {
    const int64_t tile = band * layout.tiles + across;
    const float* const x = transposed + int64_t{weight.edges[across]} * kWidth;
    for_each_slice(weight, tile, [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
      prefetch_next_tile<kWidth>(x + kTileColumns * kWidth, slice - tile * weight.tile_slices);
      decode(weight, slice, entry, length, weights);
      const DecodedSlice decoded{weights,
                                 weight.columns + entry,
                                 weight.rows + slice * kSliceRows,
                                 length,
                                 weight.values + entry / kSliceRows * value_bits,
                                 value_bits};
      multiply_slice<kVectors, kHeight>(decoded, x, sums);
    });
  }
}

struct ManyTokens : Kernel<Slices> {
  const SlicesView weight{layout, product.data};
  float* const copy = arena.take<float>(cols * max_tokens);
  float* const sums = arena.take<float>(layout.band_rows * max_tokens);
  // The inner loop's stride is a constant, `width`. A feature-major x with that stride is read
  // where it is, and one with another stride is copied.
  const int64_t width = round_up(tokens, kLanes);
  const bool reads_in_place = x.is_feature_major && x.stride == width;

  void load_input() const {
    if (!x.is_feature_major) return to_feature_major(x, {copy, width, true}, tokens, cols);
    if (!reads_in_place) apply_epilogue({}, x, nullptr, {copy, width, true}, tokens, 0, cols);
  }

  Activations multiply(int64_t band) const {
    const float* const input = reads_in_place ? static_cast<float*>(x.data) : copy;
    with_block_height(layout, [&](auto kHeight) {
      with_constant<kBatchVectors>(width / kLanes, [&](auto kVectors) {
        multiply_band<kVectors, kHeight>(layout, weight, band, input, sums);
      });
    });
    return {sums, width, true};
  }
};

// ---- Up to four tokens --------------------------------------------------------------------------

#if defined(TSX_AVX2) || defined(TSX_AVX512)  // a narrower vector is four tokens anyway

constexpr int kFour = 4;
using Four = float __attribute__((vector_size(4 * kFour)));

// `x` and `sums` are feature-major, with a stride of four.
template <class Decoder>
void multiply_band_by_fours(const Slices& layout, const SlicesView& shared, int64_t band,
                            const float* x, float* __restrict sums) {
  const SlicesView weight = shared;
  for (int64_t tile = 0; tile < layout.tiles; ++tile) {
    const float* const columns = x + int64_t{weight.edges[tile]} * kFour;
    const auto multiply = [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
      const Decoder decoder(weight, slice, entry);
      Floats sum[kFour] = {};  // sum[i] has entry i of every four in the chunk
      const auto add_chunk = [&](int64_t step, Ints is_present) TSX_LAMBDA {
        decoder.prefetch(step);
        const Floats weights = decoder.scaled(decoder.unscaled(step, 0), 0);
        unroll<kFour>([&](auto i) TSX_LAMBDA {
          const uint8_t* const own = decoder.columns(step, 0) + i;
          const Floats found =
              load_fours([&](int at) TSX_LAMBDA { return columns + size_t{own[at]} * kFour; });
          sum[i] = is_present ? sum[i] + shuffle<LaneOfFour<i>>(weights, weights) * found : sum[i];
        });
      };
      int64_t step = 0;
      for (; step + kChunkSteps <= length; step += kChunkSteps) add_chunk(step, splat(-1));
      if (kChunkSteps > 1 && step < length) add_chunk(step, lane_numbers() < kSliceRows);
      float lanes[kFour][kLanes];
      unroll<kFour>([&](auto i) TSX_LAMBDA { store(lanes[i], sum_steps(sum[i])); });
      unroll<kSliceRows>([&](auto row) TSX_LAMBDA {
        float* const target = sums + weight.rows[slice * kSliceRows + row] * kFour;
        store(target, load<Four>(target) + load<Four>(lanes[row % kFour] + row / kFour * kFour));
      });
    };
    for_each_slice(weight, band * layout.tiles + tile, multiply);
  }
}

// Whole vectors overlap at this stride. They are written in order, so each puts the last one right.
struct FourTokens : Kernel<Slices> {
  const SlicesView weight{layout, product.data};
  float* const copy = arena.take<float>((cols + kWideTileColumns) * kFour);
  float* const sums = arena.take<float>(layout.band_rows * kFour + kLanes);

  void load_input() const {
    const Activations fours{copy, kFour, true};
    x.is_feature_major ? apply_epilogue({}, x, nullptr, fours, tokens, 0, cols)
                       : to_feature_major(x, fours, tokens, cols);
  }

  Activations multiply(int64_t band) const {
    std::fill_n(sums, layout.band_rows * kFour + kLanes, 0.0f);
    with_decoder(layout, [&](auto* decoder) {
      multiply_band_by_fours<std::remove_pointer_t<decltype(decoder)>>(layout, weight, band, copy,
                                                                       sums);
    });
    return {sums, kFour, true};
  }
};

#endif

// ---- One token ----------------------------------------------------------------------------------

// With AVX-512 a lookup is so cheap that two tokens are best taken one after the other.
constexpr int kFewTokens = kLanes == 16 ? 2 : 1;

template <class Decoder, int kHeight, class Table>
void multiply_band_by_token(const Slices& layout, const SlicesView& shared, int64_t band,
                            const float* x, float* __restrict sums) {
  const SlicesView weight = shared;
  for (int64_t tile = 0; tile < layout.tiles; ++tile) {
    const Table activations{x + weight.edges[tile]};
    const auto multiply = [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
      const Decoder decoder(weight, slice, entry);
      Floats sum[kChunkVectors] = {};
      const auto plus_chunk = [&](int64_t step, int part) TSX_LAMBDA {
        const Floats found = activations.template look_up<kHeight>(decoder.columns(step, part));
        return sum[part] + decoder.unscaled(step, part) * found;
      };
      int64_t step = 0;
      for (; step + kChunkSteps <= length; step += kChunkSteps) {
        decoder.prefetch(step);
        unroll<kChunkVectors>([&](auto part) TSX_LAMBDA { sum[part] = plus_chunk(step, part); });
      }
      if constexpr (kChunkSteps > 1) {  // an odd last step, then the two steps' sums as one
        if (step < length) sum[0] = lane_numbers() < kSliceRows ? plus_chunk(step, 0) : sum[0];
        sum[0] = sum_steps(sum[0]);
      }
      float lanes[kChunk];
      unroll<kChunkVectors>([&](auto part) TSX_LAMBDA {
        store(lanes + part * kLanes, decoder.scaled(sum[part], part));
      });
      const uint8_t* const rows = weight.rows + slice * kSliceRows;
      unroll<kSliceRows / kHeight>([&](auto block) TSX_LAMBDA {
        float* const target = sums + rows[block * kHeight];
        unroll<kHeight>([&](auto i) TSX_LAMBDA { target[i] += lanes[block * kHeight + i]; });
      });
    };
    for_each_slice(weight, band * layout.tiles + tile, multiply);
  }
}

struct FewTokens : Kernel<Slices> {
  const SlicesView weight{layout, product.data};
  const int64_t stride = round_up(cols, kLanes) + kWideTileColumns;  // a table is read whole
  float* const activations = arena.take<float>(max_tokens * stride);
  float* const sums = arena.take<float>(max_tokens * layout.band_rows);

  void load_input() const {
    for (int64_t token = 0; token < tokens; ++token) {
      copy_as_floats(read_token(token), cols, activations + token * stride);
    }
  }

  Activations multiply(int64_t band) const {
    std::fill_n(sums, tokens * layout.band_rows, 0.0f);
    const auto by_token = with_decoder(layout, [&](auto* decoder) {
      using Decoder = std::remove_pointer_t<decltype(decoder)>;
      if (layout.length_unit == 2) return &multiply_band_by_token<Decoder, 1, Table256>;
      return with_block_height(
          layout, [](auto kHeight) { return &multiply_band_by_token<Decoder, kHeight, Table128>; });
    });
    for (int64_t token = 0; token < tokens; ++token) {
      by_token(layout, weight, band, activations + token * stride, sums + token * layout.band_rows);
    }
    return {sums, layout.band_rows};
  }
};

}  // namespace

Product slices_product(const Slices& layout, const uint8_t* data, int64_t tokens) {
  const SlicesView weight{layout, data};
  const Product product{&layout.encoding, data,
                        (weight.values - weight.columns) * ceil_div(tokens, kLanes)};
  const int64_t rows = layout.band_rows;
  if (tokens <= kFewTokens) return make_product<FewTokens>(product, tokens, kFewTokens, 1, rows);
#if defined(TSX_AVX2) || defined(TSX_AVX512)
  if (tokens <= kFour) return make_product<FourTokens>(product, tokens, kFour, kFour, rows);
#endif
  return make_product<ManyTokens>(product, tokens, kBatchTokens, kLanes, rows);
}

void slices_linear(const Slices& layout, const uint8_t* data, const void* x, const void* bias,
                   Dtype dtype, int64_t tokens, void* y, int threads) {
  run_on_threads(slices_product(layout, data, tokens), x, bias, dtype, tokens, y, threads);
}

}  // namespace tsx::cpu::TSX_ISA
