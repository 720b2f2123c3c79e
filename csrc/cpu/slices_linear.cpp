// y[M, N] = x[M, K] * weight[N, K]^T + bias, for a weight in sorted slices, accumulated in float.
//
// Many tokens: the lanes are tokens. A block of tokens is transposed, so that a non-zero costs one
// broadcast and a few multiply-adds straight from L1:
//
//                  tokens                                   tokens
//               +----------+                             +----------+
//     x^T tile  | column c |  * weight[r, c]   adds to   |  row r   |  sums of one panel
//   128 columns +----------+                             +----------+  (up to 256 rows)
//
// Every multiply-add needs its own load, so the bound is the load ports, not the arithmetic or the
// size of the weight. Where four rows share their columns, one load serves all four. A unit of work
// is one block of tokens by one panel.
//
// Very few tokens: the lanes are the 8 rows of a slice, and activations are looked up by column.
#include "token_blocks.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// ---- Many tokens --------------------------------------------------------------------------------

struct DecodedSlice {
  const float* weights;
  const uint8_t *columns, *rows;
  int length;
};

// Rows `first` on of a slice, kRows of them, times kVectors of a tile that is kWidth tokens wide.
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
void multiply_panel(const Slices& layout, const SlicesView& weight, int64_t panel,
                    const float* transposed, float* sums) {
  constexpr int kWidth = kVectors * kLanes;
  DecodeSlice* const decode = slice_decoder(layout);
  alignas(64) float weights[kTileColumns * kSliceRows + kChunk];
  std::fill_n(sums, round_up(layout.panel_rows, kLanes) * kWidth, 0.0f);
  for (int64_t across = 0; across < layout.tiles; ++across) {
    const int64_t tile = panel * layout.tiles + across;
    const float* const x = transposed + int64_t{weight.edges[across]} * kWidth;
    for_each_slice(weight, tile, [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
      prefetch_next_tile<kWidth>(x + kTileColumns * kWidth, slice - tile * weight.tile_slices);
      decode(weight, slice, entry, length, weights);
      multiply_slice<kVectors, kHeight>(
          {weights, weight.columns + entry, weight.rows + slice * kSliceRows, length}, x, sums);
    });
  }
}

template <class T>
void many_tokens(const Slices& layout, const SlicesView& weight, const T* x, const T* bias,
                 int64_t tokens, T* y, int threads) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  // Threads take runs of panels within a block, and each transposes the blocks that it meets. That
  // repeats a little work, but needs no barrier and leaves x^T in the cache of the core using it.
  parallel_for(TokenBlock::count(tokens) * layout.panels, threads, [&](int64_t begin, int64_t end) {
    float* const sums = scratch<float>((kPanelRows + round_up(cols, kLanes)) * kBlockTokens);
    float* const transposed = sums + kPanelRows * kBlockTokens;
    for (int64_t unit = begin; unit < end; ++unit) {
      const TokenBlock block(tokens, unit / layout.panels);
      const int64_t panel = unit % layout.panels, row = panel * layout.panel_rows;
      if (unit == begin || panel == 0) transpose_in(x, cols, cols, block, transposed);
      with_block_height(layout, [&](auto kHeight) {
        with_constant<kBlockVectors>(block.width / kLanes, [&](auto kVectors) {
          multiply_panel<kVectors, kHeight>(layout, weight, panel, transposed, sums);
        });
      });
      transpose_out(sums, block, std::min(layout.panel_rows, rows - row),
                    bias ? bias + row : nullptr, y + row, rows);
    }
  });
}

// ---- Very few tokens ----------------------------------------------------------------------------

// Up to here, a pass for each token beats one pass that is padded to a whole vector of tokens.
constexpr int kFewTokens = 2;

template <class Decoder, int kHeight>
void multiply_panel_by_token(const Slices& layout, const SlicesView& shared, int64_t panel,
                             const float* x, float* __restrict sums) {
  const SlicesView weight = shared;
  for (int64_t tile = 0; tile < layout.tiles; ++tile) {
    const Table128 activations(x + weight.edges[tile]);
    const auto multiply = [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
      const Decoder decoder(weight, slice, entry);
      Floats sum[kChunkVectors] = {};
      const auto plus_chunk = [&](int64_t step, int part) TSX_LAMBDA {
        const Floats found = activations.look_up<kHeight>(decoder.columns(step, part));
        return sum[part] + decoder.unscaled(step, part) * found;
      };
      int64_t step = 0;
      for (; step + kChunkSteps <= length; step += kChunkSteps) {
        unroll<kChunkVectors>([&](auto part) TSX_LAMBDA { sum[part] = plus_chunk(step, part); });
      }
      if constexpr (kChunkSteps > 1) {  // an odd last step, then the two steps' sums as one
        if (step < length) sum[0] = lane_numbers() < kSliceRows ? plus_chunk(step, 0) : sum[0];
        sum[0] += shuffle<Exchange<kChunk / 2>>(sum[0], sum[0]);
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
    for_each_slice(weight, panel * layout.tiles + tile, multiply);
  }
}

template <class T>
void few_tokens(const Slices& layout, const SlicesView& weight, const T* x, const T* bias,
                int64_t tokens, T* y, int threads) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  const auto multiply = with_decoder(layout, [&](auto* decoder) {
    return with_block_height(layout, [](auto kHeight) {
      return &multiply_panel_by_token<std::remove_pointer_t<decltype(decoder)>, kHeight>;
    });
  });
  parallel_for(layout.panels, threads, [&](int64_t begin, int64_t end) {
    const int64_t stride = round_up(cols, kLanes) + kTileColumns;  // a table is always read whole
    // The lanes that run past the last slice take any byte for a column, before they are dropped.
    float* const activations = scratch<float>(tokens * stride + 256 - kTileColumns);
    for (int64_t token = 0; token < tokens; ++token) {
      for_each_vector(cols, [&](int64_t at, int64_t count) TSX_LAMBDA {
        store(activations + token * stride + at, load_floats(x + token * cols + at, count));
      });
    }
    for (int64_t panel = begin; panel < end; ++panel) {
      const int64_t first = panel * layout.panel_rows;
      for (int64_t token = 0; token < tokens; ++token) {
        alignas(64) float sums[kPanelRows] = {};
        multiply(layout, weight, panel, activations + token * stride, sums);
        for_each_vector(std::min(layout.panel_rows, rows - first), [&](int64_t at, int64_t count) {
          const Floats shift = bias ? load_floats(bias + first + at, count) : Floats{};
          store_floats(y + token * rows + first + at, load_floats(sums + at) + shift, count);
        });
      }
    }
  });
}

}  // namespace

void slices_linear(const Slices& layout, const uint8_t* data, const void* x, const void* bias,
                   Dtype dtype, int64_t tokens, void* y, int threads) {
  if (tokens == 0) return;
  const SlicesView weight(layout, data);
  const int64_t entries = weight.values - weight.columns;
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    const auto multiply = tokens <= kFewTokens ? few_tokens<T> : many_tokens<T>;
    multiply(layout, weight, static_cast<const T*>(x), static_cast<const T*>(bias), tokens,
             static_cast<T*>(y), threads_for(entries * ceil_div(tokens, kLanes), threads));
  });
}

}  // namespace tsx::cpu::TSX_ISA
