// The integer product for 5 to 8 bits with one scale for each row, on Intel's matrix unit.
//
// AMX multiplies a tile of 16 tokens by 64 bytes, by one of 16 words by 16 rows. The second is just
// how a panel lies, so the weight is loaded as it is packed. Two tiles of each make four of sums:
//
//                    panel 0 (tile 6)   panel 1 (tile 7)
//     tokens (4)        sums (0)           sums (1)
//     tokens (5)        sums (2)           sums (3)
//
// The formula is that of integer_panels.cpp, and so is every result. The token after the last is
// all ones, so that each row's sum of codes comes out of the same instructions.
#include "panels_tokens.h"

#ifdef TSX_AMX

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int kSide = 16, kTileWords = kSide * kSide, kRowBytes = 64;
using Rows = RowBlock<2>;

// Sets all eight tiles to their full size, for as long as it lives. It then puts back the sizes
// that it found, in case another library in the process sets them only once for each thread.
class FullTiles {
 public:
  FullTiles() {
    Sizes full{1};
    std::fill_n(full.row_bytes, 8, kRowBytes);
    std::fill_n(full.rows, 8, kSide);
    _tile_storeconfig(&found_);
    set(full);
  }
  ~FullTiles() { set(found_); }

 private:
  struct Sizes {
    uint8_t palette;  // 0 releases the tiles
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  // GCC 12's intrinsics declare only the first 8 of the bytes that they read and write.
  void set(const Sizes& sizes) const {
    asm volatile("" : : "r"(&sizes), "r"(&found_) : "memory");
    _tile_loadconfig(&sizes);
    asm volatile("" : : "r"(&sizes) : "memory");
  }

  Sizes found_;
};

struct Tiles : Kernel<Panels> {
  const int64_t steps = ceil_div(layout.row_words, kSide);
  const int64_t padded_tokens = round_up(max_tokens + 1, 2 * kSide);
  uint32_t* const words =
      arena.take<uint32_t>(padded_tokens * steps * kSide);  // [tile][step][token][word]
  uint32_t* const level_sums = arena.take<uint32_t>(padded_tokens);
  uint32_t* const offsets = arena.take<uint32_t>(padded_tokens);
  float* const scales = arena.take<float>(padded_tokens);
  uint32_t* const dots = arena.take<uint32_t>(padded_tokens * Rows::kRows);
  uint32_t* const last_codes = arena.take<uint32_t>(2 * kTileWords);

  uint32_t* tile_at(int64_t token, int64_t step) const {
    return words + (token / kSide * steps + step) * kTileWords + token % kSide * kSide;
  }

  void load_input() const {
    for_each_token_vector(*this, [&](int64_t token, const TokenVector& vector) TSX_LAMBDA {
      const Ints offset =
          product.input_grid.symmetric ? Ints{} : round_to_ints(vector.grids.zero) - 128;
      Ints total{};
      for (int64_t step = 0; step < steps; ++step) {
        Floats square[kSide] = {};
        for (int64_t i = 0; i < std::min<int64_t>(kSide, layout.row_words - step * kSide); ++i) {
          const int64_t column = 4 * (step * kSide + i);
          Ints levels[4];
          vector.read_levels(column, cols - column, levels);
          unroll<4>([&](auto j) TSX_LAMBDA { total += levels[j], levels[j] += offset; });
          square[i] = Floats(join<int8_t>(levels));
        }
        transpose(square);
        std::memcpy(tile_at(token, step), square, sizeof square);
      }
      store(level_sums + token, total);
      store(offsets + token, offset);
      store(scales + token, vector.grids.scale);
    });
    for (int64_t step = 0; step < steps; ++step)
      std::fill_n(tile_at(tokens, step), kSide, 0x01010101);
  }

  Activations multiply(int64_t block) const {
    const Rows rows(layout, product.data, block);
    // A last step of fewer than 16 words is copied, since what follows it may not exist.
    const int64_t whole = layout.row_words / kSide, rest = layout.row_words % kSide * kSide;
    for (int v = 0; v < 2 && rest; ++v) {
      uint32_t* const target = last_codes + v * kTileWords;
      std::fill(std::copy_n(rows.vectors[v].words + whole * kTileWords, rest, target),
                target + kTileWords, 0);
    }
    asm volatile("" : : : "memory");
    const int64_t needed = tokens + !product.input_grid.symmetric;
    for (int64_t token = 0; token < needed; token += 2 * kSide) {
      const bool has_both = token + kSide < needed;
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (int64_t step = 0; step < steps; ++step) {
        const auto codes = [&](int v) {
          return step < whole ? rows.vectors[v].words + step * kTileWords
                              : last_codes + v * kTileWords;
        };
        _tile_loadd(4, tile_at(token, step), kRowBytes);
        _tile_loadd(6, codes(0), kRowBytes);
        _tile_dpbsud(0, 4, 6);
        _tile_loadd(7, codes(1), kRowBytes);
        _tile_dpbsud(1, 4, 7);
        if (has_both) {
          _tile_loadd(5, tile_at(token + kSide, step), kRowBytes);
          _tile_dpbsud(2, 5, 6);
          _tile_dpbsud(3, 5, 7);
        }
        if (token < 4 * kSide)
          prefetch_tile(next_panel(layout, rows, token / (2 * kSide)) + step * kTileWords);
      }
      uint32_t* const target = dots + token * Rows::kRows;
      _tile_stored(0, target, 2 * kRowBytes);
      _tile_stored(1, target + kSide, 2 * kRowBytes);
      _tile_stored(2, target + kSide * Rows::kRows, 2 * kRowBytes);
      _tile_stored(3, target + kSide * Rows::kRows + kSide, 2 * kRowBytes);
    }
    asm volatile("" : : : "memory");

    for (int v = 0; v < 2; ++v) {
      const Words zero = Words(rows.vectors[v].zero_vector(0));
      const Words code_sums = load<Words>(dots + tokens * Rows::kRows + v * kLanes);
      const Floats scale = rows.vectors[v].scale_vector(0);
      for (int64_t token = 0; token < tokens; ++token) {
        uint32_t* const own = dots + token * Rows::kRows + v * kLanes;
        const Words exact =
            load<Words>(own) - zero * level_sums[token] - code_sums * offsets[token];
        store(own, to_floats(Ints(exact)) * scale * scales[token]);
      }
    }
    return {dots, Rows::kRows};
  }

  static void prefetch_tile(const uint32_t* tile) {
    for (int row = 0; row < kSide; ++row) __builtin_prefetch(tile + row * kSide, 0, kL2);
  }
};

void run_with_tiles(const Product& product, const Operands& operands, int64_t first, int64_t end) {
  FullTiles tiles;
  run_kernel<Tiles>(product, operands, first, end);
}

}  // namespace

Product whole_rows_product(const Product& product, int64_t tokens) {
  Product made = make_product<Tiles>(product, tokens, batch_limit(product.encoding->cols), kLanes,
                                     Rows::kRows);
  made.kernel = run_with_tiles;
  return made;
}

}  // namespace tsx::cpu::TSX_ISA

#endif
