// Packs a matrix of codes into the dense panels layout, and decodes single rows of it.
#include "panels.h"
#include "scratch.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// One word from the next `count` codes (or as many as fit), the first in the lowest bits.
template <int kBits>
TSX_INLINE uint32_t pack_word(const uint8_t* codes, int64_t count) {
  constexpr int kCodes = 32 / kBits;
  uint64_t bytes = 0;
  if (count >= kCodes) {
    std::memcpy(&bytes, codes, kCodes);
  } else {
    std::memcpy(&bytes, codes, count);
  }
  if constexpr (kBits == 4) {  // close the gaps between nibbles, then bytes, then halves
    bytes = (bytes | bytes >> 4) & 0x00ff00ff00ff00ff;
    bytes = (bytes | bytes >> 8) & 0x0000ffff0000ffff;
    bytes |= bytes >> 16;
  }
  return uint32_t(bytes);
}

// Adds word `index` to a row of zeros; the reverse of `widen_word`.
TSX_INLINE void put_word(int64_t narrow_bits, int64_t index, uint32_t word, uint32_t* row) {
  const auto stored = [&](int64_t at) -> uint32_t& { return row[at * kPanelHeight]; };
  if (narrow_bits == 0) {
    stored(index) = word;
  } else if (narrow_bits == 2) {
    stored(index / 2) |= word << index % 2 * 2;
  } else if (index % 4 < 3) {
    stored(index / 4 * 3 + index % 4) |= word;
  } else {
    for (int bit = 0; bit < 3; ++bit)
      stored(index / 4 * 3 + bit) |= (word >> bit & 0x11111111) << 3;
  }
}

template <int kCodes>
struct WordOfCode {
  static constexpr int lane(int i) { return i / kCodes; }
};

// A row's stored words lie in as many cache lines. So that those misses overlap, a loop that does
// nothing else first copies the words to `room`, which has a vector to spare.
template <int kBits, class T>
void decode_row(const Panels& layout, const PanelRow row, uint32_t* room, T* out) {
  constexpr int kCodes = 32 / kBits;
  for (int64_t word = 0; word < layout.row_words; ++word)
    room[word] = row.words[word * kPanelHeight];
  for (int64_t group = 0; group < layout.groups; ++group) {
    const GroupSpan span(layout, group);
    const float scale = to_float(row.scales[group * kPanelHeight]);
    const int zero = row.zero_points ? row.zero_points[group * kPanelHeight] : row.zero_code;
    for_each_vector(span.columns, [&](int64_t at, int64_t count) TSX_LAMBDA {
      const Words next = load<Words>(room + span.first_word + at / kCodes);
      const Words words = shuffle<WordOfCode<kCodes>>(next, next);
      const Words shifts = Words((lane_numbers() + int32_t(at % kCodes)) & (kCodes - 1)) * kBits;
      const Ints codes = Ints(words >> shifts) & ((1 << kBits) - 1);
      store_floats(out + span.first_column + at, saturate<T>(to_floats(codes - zero) * scale),
                   count);
    });
  }
}

}  // namespace

void fill_panels(const Panels& layout, const uint8_t* codes, const BFloat16* scales,
                 const uint8_t* zero_points, uint8_t* data, int threads) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  with_code_bits(layout.encoding, [&](auto kBits) {
    constexpr int kCodes = 32 / kBits;
    parallel_for(layout.panels, threads_for(rows * cols, threads), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * kPanelHeight; row < std::min(end * kPanelHeight, rows); ++row) {
        const PanelRow target(layout, data, row);
        for (int64_t group = 0; group < layout.groups; ++group) {
          const GroupSpan span(layout, group);
          const int64_t from = row * layout.groups + group, to = group * kPanelHeight;
          const_cast<BFloat16*>(target.scales)[to] = scales[from];
          if (zero_points) const_cast<uint8_t*>(target.zero_points)[to] = zero_points[from];
          const uint8_t* const source = codes + row * cols + span.first_column;
          for (int64_t word = 0; word < span.words; ++word) {
            const uint32_t packed =
                pack_word<kBits>(source + word * kCodes, span.columns - word * kCodes);
            put_word(layout.narrow_bits, span.first_word + word, packed,
                     const_cast<uint32_t*>(target.words));
          }
        }
      }
    });
  });
}

void panels_lookup(const Panels& layout, const uint8_t* data, const int64_t* indices, int64_t count,
                   void* out, int threads) {
  const int64_t cols = layout.encoding.cols;
  parallel_for(count, threads_for(count * cols, threads), [&](int64_t begin, int64_t end) {
    const Scratch room(RowBlock<1>::words_of_room(layout) * sizeof(uint32_t));
    const Scratch row_room((layout.row_words + kLanes) * sizeof(uint32_t));
    with_code_bits(layout.encoding, [&](auto kBits) {
      with_dtype(layout.encoding.dtype, [&](auto type) {
        for (int64_t i = begin; i < end; ++i) {
          PanelRow row(layout, data, indices[i]);
          const RowBlock<1> neighbours(layout, data, indices[i] / kLanes);
          row.words = neighbours.widened(layout, room.data<uint32_t>()).vectors->words +
                      indices[i] % kLanes;
          decode_row<kBits>(layout, row, row_room.data<uint32_t>(),
                            static_cast<decltype(type)*>(out) + i * cols);
        }
      });
    });
  });
}

}  // namespace tsx::cpu::TSX_ISA
