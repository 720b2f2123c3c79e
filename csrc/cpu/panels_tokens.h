// What the integer kernels for panels and many tokens share. They quantize a vector of tokens at a
// time, and multiply a block of rows by one tile of tokens after another.
#pragma once

#include "panels.h"
#include "product_kernel.h"
#include "token_grids.h"

namespace tsx::cpu::TSX_ISA {

// The most tokens in a batch: their quantized values should stay in L2.
inline int64_t batch_limit(int64_t token_bytes) {
  return std::clamp<int64_t>((384 << 10) / token_bytes, 64, 256);
}

// One vector of feature-major tokens, with their grids.
struct TokenVector {
  const float* x;
  int64_t stride;
  TokenGrids grids;
  CodedInput coded;

  // Quantizes the columns from `first` on. Those after the first `count` are at level 0.
  template <int kColumns>
  TSX_INLINE void read_levels(int64_t first, int64_t count, Ints (&levels)[kColumns]) const {
    const auto read = [&](const auto& level) TSX_LAMBDA {
      if (count >= kColumns)
        return unroll<kColumns>([&](auto i) TSX_LAMBDA { levels[i] = level(first + i); });
      unroll<kColumns>([&](auto i)
                           TSX_LAMBDA { levels[i] = i < count ? level(first + i) : Ints{}; });
    };
    if (coded.data) {
      return read([&](int64_t column) TSX_LAMBDA {
        return load_bytes(coded.data + coded.offsets[column]) - round_to_ints(grids.zero);
      });
    }
    read([&](int64_t column)
             TSX_LAMBDA { return round_to_ints(grids.ratio(load_floats(x + column * stride))); });
  }
};

// Calls body(first token, TokenVector) for each vector of a kernel's input.
template <class Body>
TSX_INLINE void for_each_token_vector(const Kernel<Panels>& kernel, const Body& body) {
  const Activations x = kernel.x;
  const GridParams& grid = kernel.product.input_grid;
  for (int64_t token = 0; token < kernel.tokens; token += kLanes) {
    TokenVector vector{};
    if (kernel.coded.data) {
      vector.grids = {grid, {}}, vector.coded = {kernel.coded.data + token, kernel.coded.offsets};
    } else {
      const Activations own =
          x.is_feature_major ? x.from(token, 0) : Activations{kernel.staged, kLanes, true};
      if (!x.is_feature_major) {
        to_feature_major(x.from(token, 0), own, std::min<int64_t>(kLanes, kernel.tokens - token),
                         kernel.cols);
      }
      vector.x = static_cast<const float*>(own.data), vector.stride = own.stride;
      fit_token_grids<1>(grid, own, 1, kernel.cols, &vector.grids);
    }
    body(token, vector);
  }
}

// Fills each lane with Elements, the first lowest, from every `step`th of `values`.
template <class Element>
TSX_INLINE Words join(const Ints* values, int step = 1) {
  constexpr int kBits = 8 * sizeof(Element), kCount = 32 / kBits;
  // With half their range added they are all positive, so that none borrows from the next.
  constexpr uint32_t kHalves = kCount == 4 ? 0x80808080 : 0x80008000;
  Words word = Words{} + kHalves;
  unroll<kCount>([&](auto i) TSX_LAMBDA { word += Words(values[i * step]) << i * kBits; });
  return word ^ kHalves;
}

// Calls body(first token, tokens as a constant) for tiles of kTokens, and then for narrower ones.
template <int kTokens, class Body>
TSX_INLINE void for_each_tile(int64_t tokens, const Body& body, int64_t token = 0) {
  for (; token + kTokens <= tokens; token += kTokens)
    body(token, std::integral_constant<int, kTokens>{});
  if constexpr (kTokens > 1) for_each_tile<kTokens / 2>(tokens, body, token);
}

// The panel that a tile should prefetch. Tiles take turns at those of the next block.
template <int kVectors>
TSX_INLINE const uint32_t* next_panel(const Panels& layout, const RowBlock<kVectors>& rows,
                                      int64_t tile) {
  constexpr int kPanels = ceil_div(kVectors, kPanelVectors);
  return rows.vectors->words + (kPanels + tile % kPanels) * stored_words(layout) * kPanelHeight;
}

// A faster kernel for 8-bit codes with one scale for each row. On x86 with no VNNI it is in
// integer_split.cpp, and with AMX in integer_amx.cpp. Other builds have none.
Product whole_rows_product(const Product& product, int64_t tokens);

}  // namespace tsx::cpu::TSX_ISA
