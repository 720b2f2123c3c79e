// The integer product for bytes with one scale for each row, turned so that the lanes are tokens
// and the weight's words are broadcast.
//
// It reads the same tokens as the tiles in panels_tiles.h, and gives the same results. But its sums
// are feature-major, as encoders and convolutions hold them, so they need no transposition. It is
// for AVX-512 with VNNI and no AMX. With AVX-VNNI's 16 registers, the tiles are faster (Zen 5).
#pragma once

#include "float_tiles.h"
#include "panels_tiles.h"
#include "panels_tokens.h"

namespace tsx::cpu::TSX_ISA {

// One block of rows, which is multiplied by one strip of tokens after another.
template <class Method, class Kernel>
class StripProduct {
  static_assert(Method::kParts == 1 && Method::kCodeShift == 0);
  using Rows = typename Kernel::Rows;
  static constexpr int kTileRows = tile_rows(kStripVectors);

 public:
  StripProduct(const Rows& rows, const Kernel& kernel) : rows_(rows), kernel_(kernel) {
    unroll<Rows::kRows / kLanes>([&](auto v) TSX_LAMBDA {
      const PanelRow& own = rows.vectors[v];
      store(level_factors_ + v * kLanes, own.zero_points ? own.zero_vector(0) : splat(1));
      store(scales_ + v * kLanes, own.scale_vector(0));
      __builtin_prefetch(own.scales + 2 * Rows::kRows);
    });
  }

  Activations run() {
    for_each_strip(kernel_.tokens, [&](int64_t token, auto kVectors) {
      for (int row = 0; row < Rows::kRows; row += kTileRows) {
        if (kernel_.may_pass_a_byte && token == 0 && row % kLanes == 0) {
          multiply_tile<kVectors, true>(row, token);
        } else {
          multiply_tile<kVectors, false>(row, token);
        }
      }
    });
    return {kernel_.sums, kernel_.max_tokens, true};
  }

 private:
  // The first tile to read a vector of rows also sums their codes. A pass of its own would only
  // wait for the cache.
  template <int kVectors, bool kSumsCodes>
  TSX_NOINLINE void multiply_tile(int row, int64_t token) {
    const int64_t words = kernel_.layout.row_words, step = prefetch_step_;
    const uint32_t* x = kernel_.parts.from(token).data;
    const uint32_t* codes = rows_.vectors[row / kLanes].words + row % kLanes;
    const uint32_t* const end = codes + words * kPanelHeight;
    const char* ahead = std::exchange(ahead_, ahead_ + words * step);
    Ints dot[kTileRows][kVectors] = {}, code_sums{};
    do {
      __builtin_prefetch(ahead, 0, kL2);
      Ints tokens[kVectors];
      unroll<kVectors>([&](auto v) TSX_LAMBDA {
        tokens[v] = load<Ints>(x + v * words * kLanes);
        keep_in_register(tokens[v]);
      });
      unroll<kTileRows>([&](auto r) TSX_LAMBDA {
        const Words word = Words{} + codes[r];
        unroll<kVectors>([&](auto v) TSX_LAMBDA { add(dot[r][v], word, tokens[v]); });
      });
      if constexpr (kSumsCodes) add(code_sums, load<Words>(codes), splat(0x01010101));
      x += kLanes, ahead += step;
    } while ((codes += kPanelHeight) < end);
    if constexpr (kSumsCodes) store(code_sums_ + row, code_sums);

    float* const sums = kernel_.sums + row * kernel_.max_tokens + token;
    const int64_t stride = kernel_.max_tokens;
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      const int64_t at = token + v * kLanes;
      const Words levels = load<Words>(kernel_.level_sums.data + at);
      const Words offsets = load<Words>(kernel_.offsets + at);
      const Floats token_scales = load_floats(kernel_.scales + at);
      unroll<kTileRows>([&](auto r) TSX_LAMBDA {
        keep_in_register(dot[r][v]);
        const Words exact =
            Words(dot[r][v]) - level_factors_[row + r] * levels - code_sums_[row + r] * offsets;
        store(sums + r * stride + v * kLanes,
              to_floats(Ints(exact)) * scales_[row + r] * token_scales);
      });
    });
  }

  static TSX_INLINE void add(Ints& sum, Words word, Ints tokens) {
    sum = Method::add(sum, &word, &tokens);
    keep_in_register(sum);
  }

  const Rows& rows_;
  const Kernel& kernel_;
  uint32_t code_sums_[Rows::kRows] = {};
  uint32_t level_factors_[Rows::kRows];  // the zero point, unless `level_sums` includes it
  float scales_[Rows::kRows];
  // The next block is prefetched evenly, a few bytes for each word that a tile multiplies.
  const char* ahead_ = reinterpret_cast<const char*>(next_panel(kernel_.layout, rows_, 0));
  const int64_t prefetch_step_ =
      ceil_div(kTileRows * sizeof(uint32_t), ceil_div(kernel_.tokens, kStripTokens));
};

}  // namespace tsx::cpu::TSX_ISA
