// y[M, N] = quantized(x)[M, K] * weight[N, K]^T, for dense codes in panels, in integers.
//
// A token is quantized to levels, which are stored as s = level + offset so that they fit a signed
// byte. Within a group the sum is exact:
//
//     sum((code - zero) * level) = sum(code * s) - zero * sum(level) - offset * sum(code)
//
// and only its product with the two scales is float. The weight is read as it is packed, and its
// rows are the lanes, except in panels_strips.h. A few tokens are bound by memory, and many by the
// multipliers.
#include "panels_strips.h"
#include "panels_tiles.h"
#include "panels_tokens.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// Up to here a second pass over the weight, for its sums of codes, costs more than it saves.
constexpr int kFewTokens = std::max(4, kLanes / 2);

// Each token is quantized on its own, and all of them make one tile.
//
// The sums of codes that an offset needs would cost as much as another token. Usually only a few
// levels are too large for a byte, so those are clamped, and the excess is multiplied afterwards.
template <class Method>
struct FewTokens : Tokens<Method, 1> {
  using Element = typename Method::Element;
  using Rows = typename Tokens<Method, 1>::Rows;
  static constexpr int kCodes = Method::kCodes, kCodeBits = 32 / kCodes;

  struct Excess {
    int32_t token, group, word, shift;
    float value;
  };

  const int64_t most_excess = this->cols / 32;  // for each token
  uint8_t* const codes = this->arena.template take<uint8_t>(this->cols);
  Excess* const excess = this->arena.template take<Excess>(this->max_tokens * most_excess);
  int64_t* const excess_count = this->arena.template take<int64_t>(1);

  void load_input() const {
    const Panels& layout = this->layout;
    *excess_count = 0;
    for (int64_t token = 0; token < this->tokens; ++token) {
      const Activations input = this->read_token(token);
      BFloat16 scale;
      uint8_t zero;
      quantize(input.data, input.dtype, nullptr, 1, this->cols, this->cols, this->grid, codes,
               &scale, &zero, 1);
      this->scales[token] = to_float(scale);
      const int subtracted = !this->may_pass_a_byte || clamp_codes(token, zero) ? zero : 128;
      this->offsets[token] = zero - subtracted;
      if (subtracted != zero) std::fill_n(this->ones.data, this->ones.items, 0x01010101);
      Element* const target = reinterpret_cast<Element*>(&this->parts.at(token, 0));
      for (int64_t group = 0; group < layout.groups; ++group) {
        const GroupSpan span(layout, group);
        const int32_t levels = arrange(codes + span.first_column, span.columns, zero, subtracted,
                                       target + span.first_word * kCodes);
        this->level_sums.at(token, group) = uint32_t(levels) * this->shared_zero();
      }
    }
  }

  // Brings the levels within a signed byte. Returns false if it stops, as too many are outside.
  bool clamp_codes(int32_t token, int zero) const {
    const uint8_t lowest = std::max(zero - 128, 0), highest = std::min(zero + 127, 255);
    const auto is_outside = [=](uint8_t code) {
      return uint8_t(code - lowest) > uint8_t(highest - lowest);
    };
    const int64_t group_size = this->layout.encoding.group_size, before = *excess_count;
    for (int64_t first = 0; first < this->cols; first += 64) {
      const int64_t end = std::min(first + 64, this->cols);
      uint8_t has_any = 0;
      for (int64_t at = first; at < end; ++at) has_any |= is_outside(codes[at]);
      for (int64_t at = first; at < end && has_any; ++at) {
        if (!is_outside(codes[at])) continue;
        if (*excess_count == before + most_excess) return false;
        const int32_t group = at / group_size, place = at % group_size;
        const uint8_t clamped = std::clamp(codes[at], lowest, highest);
        excess[(*excess_count)++] = {
            token, group, int32_t(group * this->layout.group_words + place / kCodes),
            place % kCodes * kCodeBits, (codes[at] - clamped) * this->scales[token]};
        codes[at] = clamped;
      }
    }
    return true;
  }

  Activations multiply(int64_t block) const {
    if constexpr (kCodes == 8) {
      if (this->layout.narrow_bits == 2) return multiply_rows<2>(block);
      if (this->layout.narrow_bits == 3) return multiply_rows<3>(block);
    }
    return multiply_rows<0>(block);
  }

  template <int kNarrowBits>
  Activations multiply_rows(int64_t block) const {
    const Rows rows(this->layout, this->product.data, block);
    const bool has_offsets = std::any_of(this->offsets, this->offsets + this->tokens,
                                         [](uint32_t offset) { return offset; });
    if (has_offsets) sum_codes<Method, kNarrowBits>(rows, *this);
    with_constant<kFewTokens>(this->tokens, [&](auto kTokens) {
      multiply_tile<Method, kNarrowBits, kTokens>(rows, *this, 0, has_offsets,
                                                  rows.vectors->words + kWordsAhead);
    });
    for (const Excess* own = excess; own < excess + *excess_count; ++own) {
      unroll<Rows::kRows / kLanes>([&](auto v) TSX_LAMBDA {
        const PanelRow& row = rows.vectors[v];
        const Ints code =
            Ints(word_of<kNarrowBits>(row, own->word) >> own->shift) & ((1 << kCodeBits) - 1);
        const Floats weight =
            to_floats(code - row.zero_vector(own->group)) * row.scale_vector(own->group);
        float* const sum = this->sums + own->token * Rows::kRows + v * kLanes;
        store(sum, load_floats(sum) + weight * own->value);
      });
    }
    return {this->sums, Rows::kRows};
  }

  // Stores a group's codes in the method's order, padding its last word with level 0. Returns the
  // sum of its levels.
  static int32_t arrange(const uint8_t* __restrict codes, int64_t columns, int zero, int subtracted,
                         Element* __restrict target) {
    const auto store_words = [&](const uint8_t* from, int64_t words, Element* to) TSX_LAMBDA {
      for (int64_t at = 0; at < words * kCodes; at += kCodes) {
        unroll<kCodes>([&](auto i) TSX_LAMBDA {
          constexpr int kPlace =
              i % Method::kParts * (kCodes / Method::kParts) + i / Method::kParts;
          to[at + kPlace] = Element(from[at + i] - subtracted);
        });
      }
    };
    const int64_t whole = columns / kCodes;
    store_words(codes, whole, target);
    if (columns % kCodes) {
      uint8_t last[kCodes];
      for (int i = 0; i < kCodes; ++i)
        last[i] = i < columns % kCodes ? codes[whole * kCodes + i] : zero;
      store_words(last, 1, target + whole * kCodes);
    }
    int32_t levels = -zero * columns;
    for (int64_t i = 0; i < columns; ++i) levels += codes[i];
    return levels;
  }
};

// The tokens are quantized a vector of them at a time, and stay interleaved.
template <class Method>
struct ManyTokens : Tokens<Method, kLanes> {
  using Rows = typename Tokens<Method, kLanes>::Rows;
  static constexpr int kVectors = Method::kVectors;

  ShortGroup* const short_groups =
      this->arena.template take<ShortGroup>(this->layout.groups * kVectors);
  uint32_t* const room = this->arena.template take<uint32_t>(Rows::words_of_room(this->layout));

  void load_input() const {
    if (this->may_pass_a_byte) std::fill_n(this->ones.data, this->ones.items, 0x01010101);
    for_each_token_vector(*this, [&](int64_t token, const TokenVector& vector) TSX_LAMBDA {
      const Ints offset = this->may_pass_a_byte ? round_to_ints(vector.grids.zero) - 128 : Ints{};
      store(this->scales + token, vector.grids.scale);
      store(this->offsets + token, offset);
      for (int64_t group = 0; group < this->layout.groups; ++group) {
        const GroupSpan span(this->layout, group);
        uint32_t* target = &this->parts.from(token).at(0, span.first_word * Method::kParts);
        Ints total{};
        for (int64_t at = 0; at < span.columns; at += Method::kCodes) {
          Ints levels[Method::kCodes];
          vector.read_levels(span.first_column + at, span.columns - at, levels);
          unroll<Method::kCodes>([&](auto i)
                                     TSX_LAMBDA { total += levels[i], levels[i] += offset; });
          unroll<Method::kParts>([&](auto p) TSX_LAMBDA {
            store(target, join<typename Method::Element>(levels + p, Method::kParts));
            target += kLanes;
          });
        }
        const Ints negated[] = {-offset, -total};
        store(&this->level_sums.from(token).at(0, group),
              this->has_short_groups ? join<int16_t>(negated)
                                     : Words(total) * uint32_t(this->shared_zero()));
      }
    });
  }

  Activations multiply(int64_t block) const {
    const Rows stored(this->layout, this->product.data, block);
    if constexpr (kLanes == 16 && Method::kParts == 1) {
      if (prefers_strips()) return StripProduct<Method, ManyTokens>(stored, *this).run();
    }
    const Rows rows = stored.widened(this->layout, room);
    if (this->may_pass_a_byte) sum_codes<Method, 0>(rows, *this);
    for (int64_t at = 0; this->has_short_groups && at < this->layout.groups * kVectors; ++at) {
      const PanelRow& row = rows.vectors[at % kVectors];
      const Words codes = this->may_pass_a_byte ? this->code_sums[at] : Words{};
      short_groups[at] = {Shorts(codes | Words(row.zero_vector(at / kVectors)) << 16),
                          row.scale_vector(at / kVectors)};
    }
    for_each_tile<Method::kTokens>(this->tokens, [&](int64_t token, auto kTokens) {
      const uint32_t* const ahead = next_panel(this->layout, stored, token / Method::kTokens);
      if constexpr (Method::kCodes == 8) {
        if (this->has_short_groups)
          return multiply_short_groups<Method, kTokens>(rows, *this, token, ahead);
      }
      multiply_tile<Method, 0, kTokens>(rows, *this, token, this->may_pass_a_byte, ahead);
    });
    return {this->sums, Rows::kRows};
  }

  // A strip multiplies the empty lanes of its last vector too.
  bool prefers_strips() const {
    const int64_t empty_lanes = round_up(this->tokens, kLanes) - this->tokens;
    return this->y.is_feature_major && this->layout.groups == 1 && 10 * empty_lanes <= this->tokens;
  }
};

template <class Method>
Product make_for(const Product& product, int64_t tokens) {
  using Few = FewTokens<Method>;
  using Many = ManyTokens<Method>;
  if (tokens <= kFewTokens)
    return make_product<Few>(product, tokens, kFewTokens, 1, Few::Rows::kRows);
  const int64_t token_bytes = product.encoding->cols * sizeof(typename Method::Element);
  return make_product<Many>(product, tokens, batch_limit(token_bytes), kLanes, Many::Rows::kRows);
}

}  // namespace

Product integer_product(const Panels& layout, const GridParams& input_grid, const uint8_t* data,
                        int64_t tokens) {
  const Product product{&layout.encoding, data, layout.encoding.rows * layout.row_words * tokens,
                        input_grid};
  if (layout.encoding.code_bits == 4) return make_for<Nibbles>(product, tokens);
#if defined(TSX_AMX) || !defined(TSX_DOT) && (defined(TSX_AVX2) || defined(TSX_AVX512))
  constexpr int kLeastForWholeRows = 5;
  if (layout.groups == 1 && tokens >= kLeastForWholeRows)
    return whole_rows_product(product, tokens);
#endif
  return make_for<Octets>(product, tokens);
}

}  // namespace tsx::cpu::TSX_ISA
