// The register tiles of the integer product for panels, and the form of the tokens that they read.
// integer_panels.cpp has the formula.
#pragma once

#include "panels_methods.h"
#include "product_kernel.h"

namespace tsx::cpu::TSX_ISA {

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

}  // namespace tsx::cpu::TSX_ISA
