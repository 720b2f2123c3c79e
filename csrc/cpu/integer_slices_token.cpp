// The integer product of paired slices of 4-bit codes with one token.
//
// The lanes are entries, and each looks up its activation by its column. As bytes, a tile's 256
// activations are a table that shuffles can search, 4 * kLanes entries at a time. That still takes
// more instructions than all the rest, so this kernel is bound by them and not by memory.
#include "product_kernel.h"
#include "slices_methods.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int kPairsInVector = sizeof(Chars) / kPairEntries;

// In each 128 bits, which hold a pair of steps, brings each row's two entries together.
struct ByRow {
  static constexpr int lane(int i) { return i / 16 * 16 + i % 16 / 2 + i % 2 * kSliceRows; }
};

// Adds up the 128-bit parts of a vector.
TSX_INLINE Ints sum_pairs(Ints value) {
  if constexpr (kLanes >= 8) value += shuffle<Exchange<4 % kLanes>>(value, value);
  return sum_steps(value);
}

struct OneToken : Kernel<Slices> {
  const SlicesView weight{layout, product.data};
  ByteTable* const tables = arena.take<ByteTable>(layout.tiles);
  BFloat16* const scale = arena.take<BFloat16>(1);
  uint8_t* const zero = arena.take<uint8_t>(1);
  uint8_t* const codes = arena.take<uint8_t>(cols + kWideTileColumns);
  float* const sums = arena.take<float>(layout.band_rows);

  void load_input() const {
    const Activations input = read_token(0);
    quantize(input.data, input.dtype, nullptr, 1, cols, cols, product.input_grid, codes, scale,
             zero, 1);
    std::memset(codes + cols, 0, kWideTileColumns);
    for (int64_t tile = 0; tile < layout.tiles; ++tile)
      tables[tile].fill(codes + weight.edges[tile]);
  }

  Activations multiply(int64_t band) const {
    std::fill_n(sums, layout.band_rows, 0.0f);
    for (int64_t tile = 0; tile < layout.tiles; ++tile) {
      for_each_slice(weight, band * layout.tiles + tile,
                     [&](int64_t slice, int64_t entry, int length)
                         TSX_LAMBDA { multiply_slice(tables[tile], slice, entry, length / 2); });
    }
    for (int64_t row = 0; row < layout.band_rows; ++row) sums[row] *= to_float(*scale);
    return {sums, layout.band_rows};
  }

  TSX_INLINE void multiply_slice(const ByteTable& table, int64_t slice, int64_t entry,
                                 int pairs) const {
    using Longs = int64_t __attribute__((vector_size(sizeof(Chars))));
    const uint8_t *columns = weight.columns + entry, *values = weight.values + entry / 2;
    const Chars zero_points =
        weight.zero_code < 0
            ? Chars(Longs{} + load<int64_t>(weight.zero_points + slice * kSliceRows))
            : Chars{} + int8_t(weight.zero_code);
    const Words token_zero = Words{} + 0x01010101u * *zero;
    Ints even{}, odd{};  // of rows 0, 2, 4 and 6, and of the others
    for (int left = pairs; left > 0; left -= kPairsInVector) {
      prefetch_ahead(columns, 1), prefetch_ahead(values, 1);
      const UnsignedShorts bytes = load_bytes_as_shorts(values);
      Chars levels = Chars((bytes | bytes << 4) & 0x0f0f) - zero_points;
      if (left < kPairsInVector) levels &= Chars(lane_numbers() < 4 * left);
      levels = shuffle<ByRow>(levels, levels);
      const Chars indices = load<Chars>(columns);
      const Words found = Words(table.look_up(shuffle<ByRow>(indices, indices)));
      const Shorts products =
          dot_byte_pairs(found, Ints(levels)) - dot_byte_pairs(token_zero, Ints(levels));
      even += Ints(Words(products) << 16) >> 16, odd += Ints(products) >> 16;
      columns += sizeof(Chars), values += sizeof(Chars) / 2;
    }
    float totals[2][kLanes];
    store(totals[0], to_floats(sum_pairs(even))), store(totals[1], to_floats(sum_pairs(odd)));
    unroll<kSliceRows>([&](auto row) TSX_LAMBDA {
      const int64_t at = slice * kSliceRows + row;
      sums[weight.rows[at]] += totals[row % 2][row / 2] * to_float(weight.scales[at]);
    });
  }
};

}  // namespace

Product one_token_product(const Product& product) {
  const Slices& layout = *reinterpret_cast<const Slices*>(product.encoding);
  return make_product<OneToken>(product, 1, 1, 1, layout.band_rows);
}

}  // namespace tsx::cpu::TSX_ISA
