// y[M, N] = quantized(x)[M, K] * weight[N, K]^T, for dense codes in panels, in integers.
//
// A token is quantized to levels, which are stored as s = level + offset so that they fit a signed
// byte. Within a group the sum is exact:
//
//     sum((code - zero) * level) = sum(code * s) - zero * sum(level) - offset * sum(code)
//
// and only its product with the two scales is float. The lanes are rows of the weight, which is
// read as it is packed. A few tokens are bound by memory, and many by the multipliers.
#include "panels_methods.h"
#include "panels_tokens.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int kFewTokens = 4;
constexpr std::integral_constant<int, 4> kFourWords;
constexpr int kWordsAhead = bytes_ahead(kL2) / sizeof(uint32_t);

// ---- Quantized tokens ---------------------------------------------------------------------------

// An array of 32-bit items for each token. Those of kInterleaved tokens lie side by side, as they
// come from a vector whose lanes are tokens.
template <int kInterleaved>
struct ByToken {
  uint32_t* data;
  int64_t items;

  TSX_INLINE ByToken from(int64_t token) const {
    return {data + token / kInterleaved * items * kInterleaved + token % kInterleaved, items};
  }
  // `token` may not pass the end of an interleaved set.
  TSX_INLINE uint32_t& at(int64_t token, int64_t item) const {
    return kInterleaved == 1 ? data[token * items + item] : data[item * kInterleaved + token];
  }
};

template <class Method, int kInterleaved>
struct Tokens : Kernel<Panels> {
  static constexpr bool kIsForFew = kInterleaved == 1;
  static constexpr int kBlockVectors = kIsForFew ? kPanelVectors : Method::kVectors;
  using Rows = RowBlock<kBlockVectors>;

  const GridParams& grid = product.input_grid;
  const bool may_pass_a_byte = sizeof(typename Method::Element) == 1 && !grid.symmetric;
  // Of 32 nibbles, where a loop over the words would cost more than the words do.
  const bool has_short_groups =
      Method::kCodes == 8 && layout.encoding.group_size == 32 && cols % 32 == 0;
  const int64_t padded_tokens = round_up(max_tokens, kInterleaved);
  const ByToken<kInterleaved> parts = take_for_each_token(layout.row_words * Method::kParts);
  // Each group's sum of levels; times the zero point, if all groups have the same. For many tokens
  // and short groups, it is instead the token's two factors in the correction.
  const ByToken<kInterleaved> level_sums = take_for_each_token(layout.groups);
  float* const scales = arena.take<float>(padded_tokens);
  uint32_t* const offsets = arena.take<uint32_t>(padded_tokens);
  // A token of all ones, whose products with the rows are their `code_sums`.
  const ByToken<1> ones{arena.take<uint32_t>(parts.items), parts.items};
  Words* const code_sums = arena.take<Words>(layout.groups * kBlockVectors);
  float* const sums = arena.take<float>(max_tokens * Rows::kRows);

  ByToken<kInterleaved> take_for_each_token(int64_t items) {
    return {arena.take<uint32_t>(padded_tokens * items), items};
  }
  template <int kTokens>
  TSX_INLINE void store_sums(int64_t token, const Floats (&tile)[kTokens][kBlockVectors]) const {
    unroll<kTokens * kBlockVectors>([&](auto i) TSX_LAMBDA {
      const Floats sum = tile[i / kBlockVectors][i % kBlockVectors];
      store(sums + token * Rows::kRows + i * kLanes, sum * scales[token + i / kBlockVectors]);
    });
  }
  int32_t shared_zero() const {
    const int zero = layout.encoding.zero_code;
    return zero < 0 ? 1 : zero - Method::kCodeShift;
  }
};

// ---- Multiplying --------------------------------------------------------------------------------

template <int kTokens, int kVectors, class Body>
TSX_INLINE void for_each_sum(const Body& body) {
  unroll<kTokens * kVectors>([&](auto i) TSX_LAMBDA { body(i / kVectors, i % kVectors); });
}

// The stored words of four words of nibbles, for kVectors of rows of narrow panels.
template <int kNarrowBits, int kVectors>
struct NarrowWords {
  Words stored[kVectors][kNarrowBits];

  TSX_INLINE NarrowWords(const PanelRow* rows, int64_t word) {
    unroll<kNarrowBits>([&](auto i) TSX_LAMBDA {
      const int64_t at = word / 4 * kNarrowBits + i;
      prefetch_ahead<kL2>(rows->words + at * kPanelHeight, 1);
      unroll<kVectors>([&](auto v) TSX_LAMBDA { stored[v][i] = rows[v].word_vector(at); });
    });
  }
};

template <int kNarrowBits>
TSX_INLINE Words word_of(const PanelRow& rows, int64_t word) {
  if constexpr (kNarrowBits == 0) {
    return rows.word_vector(word);
  } else {
    const NarrowWords<kNarrowBits, 1> four(&rows, word);
    Words all[kFourWords];
    unroll<kFourWords>([&](auto i)
                           TSX_LAMBDA { all[i] = widen_word<kNarrowBits, i>(four.stored[0]); });
    return all[word % kFourWords];
  }
}

// Computes the uncorrected sums of `words` from `first` on, for kVectors of rows and kTokens
// tokens. It prefetches the same words of the panel that begins at `ahead`.
template <class Method, int kNarrowBits, int kVectors, int kTokens, class Parts, class Count>
TSX_INLINE void multiply_words(const PanelRow* rows, int64_t first, Count words, const Parts x,
                               const uint32_t* ahead, Ints (&dot)[kTokens][kVectors]) {
  using Partial = typename Method::Partial;
  Partial partial[kTokens][kVectors];
  const auto multiply_word = [&](int64_t word, bool is_first, const auto& word_of) TSX_LAMBDA {
    Words codes[kVectors][Method::kParts];
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      Words all = word_of(v);
      keep_in_register(all);
      unroll<Method::kParts>([&](auto p) TSX_LAMBDA { codes[v][p] = Method::split(all, p); });
    });
    unroll<kTokens>([&](auto t) TSX_LAMBDA {
      Ints parts[Method::kParts];
      unroll<Method::kParts>([&](auto p) TSX_LAMBDA {
        parts[p] = splat(int32_t(x.at(t, word * Method::kParts + p)));
      });
      unroll<kVectors>([&](auto v) TSX_LAMBDA {
        // With too few sums to hide a multiply's latency, products are added to them afterwards.
        constexpr bool kIsChained = kTokens * kVectors >= 4;
        Partial sum =
            Method::add(kIsChained && !is_first ? partial[t][v] : Partial{}, codes[v], parts);
        keep_in_register(sum);
        partial[t][v] = kIsChained || is_first ? sum : partial[t][v] + sum;
      });
    });
  };
  const auto multiply_stored = [&](int64_t word, bool is_first) TSX_LAMBDA {
    __builtin_prefetch(ahead + word * kPanelHeight, 0, kL2);
    multiply_word(word, is_first, [&](auto v) TSX_LAMBDA {
      // Vectors of one panel share a pointer, which saves the loop a register and a shift.
      constexpr int kWithin = kVectors % kPanelVectors ? 0 : v % kPanelVectors;
      return load<Words>(rows[v - kWithin].words + word * kPanelHeight + kWithin * kLanes);
    });
  };
  const auto multiply_run = [&](int64_t word, auto count, bool is_first) TSX_LAMBDA {
    if constexpr (std::is_integral_v<decltype(count)>) {
      for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA { partial[t][v] = Partial{}; });
      const int64_t end = word + count;
      do multiply_stored(word, false);
      while (++word < end);
    } else if constexpr (kNarrowBits == 0) {
      unroll<count>([&](auto i) TSX_LAMBDA { multiply_stored(word + i, i == 0); });
    } else {
      const NarrowWords<kNarrowBits, kVectors> four(rows, word);
      unroll<count>([&](auto i) TSX_LAMBDA {
        multiply_word(word + i, i == 0, [&](int v) TSX_LAMBDA {
          return widen_word<kNarrowBits, decltype(i){}>(four.stored[v]);
        });
      });
    }
    for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA {
      keep_in_register(partial[t][v]);  // or GCC 12 copies every sum on each pass of the loop
      dot[t][v] = (is_first ? Ints{} : dot[t][v]) + Method::widen(partial[t][v]);
    });
  };
  if constexpr (!std::is_integral_v<Count> || !(Method::kHasShortSums || kNarrowBits)) {
    multiply_run(first, words, true);
  } else {
    for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA { dot[t][v] = Ints{}; });
    for (; words >= kFourWords; first += kFourWords, words -= kFourWords)
      multiply_run(first, kFourWords, false);
    if constexpr (kNarrowBits == 0) {
      if (words) multiply_run(first, words, false);
    }
  }
}

template <class Method, int kNarrowBits, class Kernel>
TSX_NOINLINE void sum_codes(const typename Kernel::Rows& block, const Kernel& kernel) {
  for (int64_t group = 0; group < kernel.layout.groups; ++group) {
    const GroupSpan span(kernel.layout, group);
    Ints dot[1][Kernel::kBlockVectors];
    multiply_words<Method, kNarrowBits>(block.vectors, span.first_word, span.words, kernel.ones,
                                        block.vectors->words + kWordsAhead, dot);
    std::memcpy(kernel.code_sums + group * Kernel::kBlockVectors, dot, sizeof dot);
  }
}

// Computes the sums of kTokens from `token` on. Inlined into its callers, it spills them (GCC 12).
template <class Method, int kNarrowBits, int kTokens, class Kernel>
TSX_NOINLINE void multiply_tile(const typename Kernel::Rows& shared, const Kernel& kernel,
                                int64_t token, bool has_offsets, const uint32_t* ahead) {
  constexpr int kVectors = Kernel::kBlockVectors;
  const typename Kernel::Rows block = shared;
  const PanelRow* const rows = block.vectors;
  const auto x = kernel.parts.from(token), level_sums = kernel.level_sums.from(token);
  Floats sums[kTokens][kVectors] = {};
  const auto multiply_group = [&](int64_t group, int64_t first, auto words) TSX_LAMBDA {
    Ints dot[kTokens][kVectors];
    multiply_words<Method, kNarrowBits>(rows, first, words, x, ahead, dot);
    const auto subtract = [&](const auto& term) TSX_LAMBDA {
      for_each_sum<kTokens, kVectors>(
          [&](int t, int v) TSX_LAMBDA { dot[t][v] = Ints(Words(dot[t][v]) - term(t, v)); });
    };
    if (rows->zero_points) {
      subtract([&](int t, int v) TSX_LAMBDA {
        const Ints zero = load_bytes(rows[v].zero_points + group * kPanelHeight);
        return Words(zero - Method::kCodeShift) * level_sums.at(t, group);
      });
    } else {
      subtract([&](int t, int) TSX_LAMBDA { return level_sums.at(t, group); });
    }
    if (has_offsets) {
      subtract([&](int t, int v) TSX_LAMBDA {
        return kernel.code_sums[group * kVectors + v] * kernel.offsets[token + t];
      });
    }
    for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA {
      sums[t][v] += to_floats(dot[t][v]) * rows[v].scale_vector(group);
    });
  };
  const Panels& layout = kernel.layout;
  if constexpr (Kernel::kIsForFew) {
    for (int64_t group = 0; kernel.has_short_groups && group < layout.groups; ++group) {
      __builtin_prefetch(rows->scales + (group + 32) * kPanelHeight, 0, kL2);
      multiply_group(group, group * kFourWords, kFourWords);
    }
  }
  for (int64_t group = 0; !kernel.has_short_groups && group < layout.groups; ++group) {
    const GroupSpan span(layout, group);
    multiply_group(group, span.first_word, span.words);
  }
  kernel.store_sums(token, sums);
}

// What a vector of rows needs for one short group.
struct ShortGroup {
  Shorts terms;  // the sum of codes and the zero point, side by side
  Floats scale;
};

// The same for many tokens and short groups, whose corrections would cost half as much as their
// products. All four factors of those fit 16 bits, so one multiplication makes both.
template <class Method, int kTokens, class Kernel>
TSX_NOINLINE void multiply_short_groups(const typename Kernel::Rows& shared, const Kernel& kernel,
                                        int64_t token, const uint32_t* ahead) {
  constexpr int kVectors = Kernel::kBlockVectors;
  const typename Kernel::Rows block = shared;
  const auto x = kernel.parts.from(token), terms = kernel.level_sums.from(token);
  const ShortGroup* own = kernel.short_groups;
  Floats sums[kTokens][kVectors] = {};
  for (int64_t group = 0, end = kernel.layout.groups; group < end; ++group, own += kVectors) {
    Ints dot[kTokens][kVectors];
    multiply_words<Method, 0>(block.vectors, group * kFourWords, kFourWords, x, ahead, dot);
    for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA {
      const Ints exact =
          add_dot_shorts(dot[t][v], own[v].terms, Shorts(splat(int32_t(terms.at(t, group)))));
      sums[t][v] += to_floats(exact) * own[v].scale;
    });
  }
  kernel.store_sums(token, sums);
}

// ---- The kernels --------------------------------------------------------------------------------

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
  if (layout.groups == 1 && tokens > kFewTokens) return whole_rows_product(product, tokens);
#endif
  return make_for<Octets>(product, tokens);
}

}  // namespace tsx::cpu::TSX_ISA
