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
// size of the weight. A unit of work is one block of tokens by one panel.
//
// Very few tokens: the lanes are the 8 rows of a slice, and activations are looked up by column.
#include "slices.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// 48 tokens by 128 columns take 24 KB, which leaves a 32 KB L1 room for the sums passing through.
constexpr int kBlockVectors = std::min(48 / kLanes, kRegisters == 16 ? 6 : 12);

// Up to here, a pass for each token beats one pass that is padded to a whole vector of tokens.
constexpr int kFewTokens = kLanes == 16 ? 2 : 1;

// ---- Many tokens --------------------------------------------------------------------------------

// transposed[column][width] = x[token][column], with zeros for the tokens past the last.
template <class T>
void transpose_in(const T* x, int64_t tokens, int64_t cols, int width, float* transposed) {
  for (int token = 0; token < width; token += kLanes) {
    for_each_vector(cols, [&](int64_t column, int64_t count) TSX_LAMBDA {
      Floats square[kLanes];
      unroll<kLanes>([&](auto i) TSX_LAMBDA {
        square[i] =
            token + i < tokens ? load_floats(x + (token + i) * cols + column, count) : Floats{};
      });
      transpose(square);
      unroll<kLanes>(
          [&](auto i) TSX_LAMBDA { store(transposed + (column + i) * width + token, square[i]); });
    });
  }
}

// y[token][row] = sums[row][token] + bias[row]
template <class T>
void transpose_out(const float* sums, int width, int64_t tokens, int64_t rows, const T* bias, T* y,
                   int64_t y_stride) {
  for (int token = 0; token < tokens; token += kLanes) {
    for_each_vector(rows, [&](int64_t row, int64_t count) TSX_LAMBDA {
      Floats square[kLanes];
      unroll<kLanes>([&](auto i)
                         TSX_LAMBDA { square[i] = load_floats(sums + (row + i) * width + token); });
      transpose(square);
      const Floats shift = bias ? load_floats(bias + row, count) : Floats{};
      unroll<kLanes>([&](auto i) TSX_LAMBDA {
        if (token + i < tokens) {
          store_floats(y + (token + i) * y_stride + row, square[i] + shift, count);
        }
      });
    });
  }
}

// As many of a slice's rows as have their sums in registers at once: enough to hide the latency of
// a multiply-add. All rows of a slice are equally long, so the loop over steps has one exit.
constexpr int rows_in_flight(int vectors) {
  int rows = kSliceRows;
  while (rows * vectors > std::min(kRegisters * 3 / 4, 24)) rows /= 2;
  return rows;
}

template <int kVectors>
TSX_INLINE void multiply_slice(const float* weights, const uint8_t* columns, const uint8_t* rows,
                               int length, const float* x, float* sums) {
  constexpr int kWidth = kVectors * kLanes;
  constexpr int kRows = rows_in_flight(kVectors);
  for (int first = 0; first < kSliceRows; first += kRows) {
    Floats sum[kRows][kVectors];
    unroll<kRows>([&](auto r) TSX_LAMBDA {
      const float* const row = sums + rows[first + r] * kWidth;
      unroll<kVectors>([&](auto v) TSX_LAMBDA { sum[r][v] = load_floats(row + v * kLanes); });
    });
    int64_t entry = first;
    do {
      unroll<kRows>([&](auto r) TSX_LAMBDA {
        const Floats weight = splat(weights[entry + r]);
        const float* column = x + size_t{columns[entry + r]} * kWidth;
        // Keeps the address in one register: Intel cores split an indexed multiply-add in two.
        asm("" : "+r"(column));
        unroll<kVectors>(
            [&](auto v) TSX_LAMBDA { sum[r][v] += weight * load_floats(column + v * kLanes); });
      });
      entry += kSliceRows;
    } while (entry < length * kSliceRows);
    unroll<kRows>([&](auto r) TSX_LAMBDA {
      float* const row = sums + rows[first + r] * kWidth;
      unroll<kVectors>([&](auto v) TSX_LAMBDA { store(row + v * kLanes, sum[r][v]); });
    });
  }
}

template <int kVectors>
void multiply_panel(const Slices& layout, const SlicesView& weight, int64_t panel,
                    const float* transposed, float* sums) {
  DecodeSlice* const decode = slice_decoder(layout.encoding);
  alignas(64) float weights[kTileColumns * kSliceRows + kChunk];
  std::fill_n(sums, round_up(layout.panel_rows, kLanes) * kVectors * kLanes, 0.0f);
  for (int64_t tile = 0; tile < layout.tiles; ++tile) {
    const float* const x = transposed + int64_t{weight.edges[tile]} * kVectors * kLanes;
    for_each_slice(weight, panel * layout.tiles + tile,
                   [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
                     decode(weight, slice, entry, length, weights);
                     multiply_slice<kVectors>(weights, weight.columns + entry,
                                              weight.rows + slice * kSliceRows, length, x, sums);
                   });
  }
}

template <class T>
void many_tokens(const Slices& layout, const SlicesView& weight, const T* x, const T* bias,
                 int64_t tokens, T* y, int threads) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  const int64_t vectors = ceil_div(tokens, kLanes);
  const int64_t blocks = ceil_div(vectors, kBlockVectors);
  // Threads take runs of panels within a block, and each transposes the blocks that it meets. That
  // repeats a little work, but needs no barrier and leaves x^T in the cache of the core using it.
  parallel_for(blocks * layout.panels, threads, [&](int64_t begin, int64_t end) {
    constexpr int kMostTokens = kBlockVectors * kLanes;
    float* const sums = scratch<float>((kPanelRows + round_up(cols, kLanes)) * kMostTokens);
    float* const transposed = sums + kPanelRows * kMostTokens;
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t block = unit / layout.panels, panel = unit % layout.panels;
      const int64_t first = vectors * block / blocks * kLanes;
      const int width = vectors * (block + 1) / blocks * kLanes - first;
      const int64_t count = std::min<int64_t>(width, tokens - first);
      if (unit == begin || panel == 0)
        transpose_in(x + first * cols, count, cols, width, transposed);
      with_constant<kBlockVectors>(width / kLanes, [&](auto kVectors) {
        multiply_panel<kVectors>(layout, weight, panel, transposed, sums);
      });
      const int64_t row = panel * layout.panel_rows;
      transpose_out(sums, width, count, std::min(layout.panel_rows, rows - row),
                    bias ? bias + row : nullptr, y + first * rows + row, rows);
    }
  });
}

// ---- Very few tokens ----------------------------------------------------------------------------

template <class Value>
void multiply_panel_by_token(const Slices& layout, const SlicesView& shared, int64_t panel,
                             const float* x, float* __restrict sums) {
  const SlicesView weight = shared;
  for (int64_t tile = 0; tile < layout.tiles; ++tile) {
    const Table128 activations(x + weight.edges[tile]);
    const auto multiply = [&](int64_t slice, int64_t entry, int length) TSX_LAMBDA {
      const SliceDecoder<Value> decode(weight, slice);
      Floats sum[kChunkVectors] = {};
      const auto plus_chunk = [&](int64_t at, int part) TSX_LAMBDA {
        return sum[part] + decode(at, part) * activations[weight.columns + at + part * kLanes];
      };
      const int64_t end = entry + length * kSliceRows;
      for (; entry + kChunk <= end; entry += kChunk) {
        unroll<kChunkVectors>([&](auto part) TSX_LAMBDA { sum[part] = plus_chunk(entry, part); });
      }
      if constexpr (kChunk > kSliceRows) {  // an odd last step, then the two steps' sums as one
        if (entry < end) sum[0] = lane_numbers() < kSliceRows ? plus_chunk(entry, 0) : sum[0];
        sum[0] += shuffle<Exchange<kChunk / 2>>(sum[0], sum[0]);
      }
      float lanes[kChunk];
      std::memcpy(lanes, sum, sizeof lanes);
      const uint8_t* const rows = weight.rows + slice * kSliceRows;
      unroll<kSliceRows>([&](auto r) TSX_LAMBDA { sums[rows[r]] += lanes[r]; });
    };
    for_each_slice(weight, panel * layout.tiles + tile, multiply);
  }
}

template <class T>
void few_tokens(const Slices& layout, const SlicesView& weight, const T* x, const T* bias,
                int64_t tokens, T* y, int threads) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  const auto multiply = with_value_type(
      layout.encoding, [](auto value) { return &multiply_panel_by_token<decltype(value)>; });
  parallel_for(layout.panels, threads, [&](int64_t begin, int64_t end) {
    const int64_t stride = round_up(cols, kLanes) + kTileColumns;  // a table is always read whole
    float* const activations = scratch<float>(tokens * stride);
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
    (tokens <= kFewTokens
         ? few_tokens<T>
         : many_tokens<T>)(layout, weight, static_cast<const T*>(x), static_cast<const T*>(bias),
                           tokens, static_cast<T*>(y),
                           threads_for(entries * ceil_div(tokens, kLanes), threads));
  });
}

}  // namespace tsx::cpu::TSX_ISA
