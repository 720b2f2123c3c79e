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
  static constexpr int kBlockVectors = kInterleaved == 1 ? kPanelVectors : Method::kVectors;
  using Rows = RowBlock<kBlockVectors>;

  const GridParams& grid = product.input_grid;
  const bool has_offsets = sizeof(typename Method::Element) == 1 && !grid.symmetric;
  const int64_t padded_tokens = round_up(max_tokens, kInterleaved);
  const ByToken<kInterleaved> parts = take_for_each_token(layout.row_words * Method::kParts);
  // Each group's sum of levels; times the zero point, if all groups have the same.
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

// Computes the uncorrected sums of `words` from `first` on, for kVectors of rows and kTokens
// tokens. It prefetches the same words of the panel that begins at `ahead`.
template <class Method, int kVectors, int kTokens, class Parts, class Count>
TSX_INLINE void multiply_words(const PanelRow* rows, int64_t first, Count words, const Parts x,
                               const uint32_t* ahead, Ints (&dot)[kTokens][kVectors]) {
  using Partial = typename Method::Partial;
  Partial partial[kTokens][kVectors];
  const auto multiply_word = [&](int64_t word, bool is_first) TSX_LAMBDA {
    __builtin_prefetch(ahead + word * kPanelHeight, 0, kL2);
    Words codes[kVectors][Method::kParts];
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      // Vectors of one panel share a pointer, which saves the loop a register and a shift.
      constexpr int kWithin = kVectors % kPanelVectors ? 0 : v % kPanelVectors;
      Words all = load<Words>(rows[v - kWithin].words + word * kPanelHeight + kWithin * kLanes);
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
  const auto multiply_run = [&](int64_t word, auto count, bool is_first) TSX_LAMBDA {
    if constexpr (std::is_integral_v<decltype(count)>) {
      for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA { partial[t][v] = Partial{}; });
      const int64_t end = word + count;
      do multiply_word(word, false);
      while (++word < end);
    } else {
      unroll<count>([&](auto i) TSX_LAMBDA { multiply_word(word + i, i == 0); });
    }
    for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA {
      keep_in_register(partial[t][v]);  // or GCC 12 copies every sum on each pass of the loop
      dot[t][v] = (is_first ? Ints{} : dot[t][v]) + Method::widen(partial[t][v]);
    });
  };
  if constexpr (Method::kRun == 0 || !std::is_integral_v<Count>) {
    multiply_run(first, words, true);
  } else {
    for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA { dot[t][v] = Ints{}; });
    for (; words >= Method::kRun; first += Method::kRun, words -= Method::kRun) {
      multiply_run(first, std::integral_constant<int, Method::kRun>{}, false);
    }
    if (words) multiply_run(first, words, false);
  }
}

template <class Method, class Kernel>
TSX_NOINLINE void sum_codes(const typename Kernel::Rows& block, const Kernel& kernel) {
  for (int64_t group = 0; group < kernel.layout.groups; ++group) {
    const GroupSpan span(kernel.layout, group);
    Ints dot[1][Kernel::kBlockVectors];
    multiply_words<Method>(block.vectors, span.first_word, span.words, kernel.ones,
                           block.vectors->words + kWordsAhead, dot);
    std::memcpy(kernel.code_sums + group * Kernel::kBlockVectors, dot, sizeof dot);
  }
}

// Computes the sums of kTokens from `token` on. Inlined into its callers, it spills them (GCC 12).
template <class Method, int kTokens, class Kernel>
TSX_NOINLINE void multiply_tile(const typename Kernel::Rows& shared, const Kernel& kernel,
                                int64_t token, const uint32_t* ahead) {
  constexpr int kVectors = Kernel::kBlockVectors;
  const typename Kernel::Rows block = shared;
  const PanelRow* const rows = block.vectors;
  const auto x = kernel.parts.from(token), level_sums = kernel.level_sums.from(token);
  const bool has_offsets = kernel.has_offsets;
  Floats sums[kTokens][kVectors] = {};
  const auto multiply_group = [&](int64_t group, int64_t first, auto words) TSX_LAMBDA {
    Ints dot[kTokens][kVectors];
    multiply_words<Method>(rows, first, words, x, ahead, dot);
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
  // In groups of 32 nibbles, a loop over the words would cost more than the words do.
  constexpr std::integral_constant<int, 4> kShortGroup;
  const Panels& layout = kernel.layout;
  int64_t group = 0;
  if (Method::kCodes == 8 && layout.group_words == kShortGroup) {
    for (const int64_t whole = layout.row_words / kShortGroup; group < whole; ++group) {
      __builtin_prefetch(rows->scales + (group + 32) * kPanelHeight, 0, kL2);
      multiply_group(group, group * kShortGroup, kShortGroup);
    }
  }
  for (; group < layout.groups; ++group) {
    const GroupSpan span(layout, group);
    multiply_group(group, span.first_word, span.words);
  }
  for_each_sum<kTokens, kVectors>([&](int t, int v) TSX_LAMBDA {
    store(kernel.sums + ((token + t) * kVectors + v) * kLanes,
          sums[t][v] * kernel.scales[token + t]);
  });
}

// ---- The kernels --------------------------------------------------------------------------------

// Each token is quantized on its own, and all of them make one tile.
template <class Method>
struct FewTokens : Tokens<Method, 1> {
  using Element = typename Method::Element;
  using Rows = typename Tokens<Method, 1>::Rows;
  static constexpr int kCodes = Method::kCodes;

  uint8_t* const codes = this->arena.template take<uint8_t>(this->cols);

  void load_input() const {
    const Panels& layout = this->layout;
    if (this->has_offsets) std::fill_n(this->ones.data, this->ones.items, 0x01010101);
    for (int64_t token = 0; token < this->tokens; ++token) {
      const Activations input = this->read_token(token);
      BFloat16 scale;
      uint8_t zero;
      quantize(input.data, input.dtype, nullptr, 1, this->cols, this->cols, this->grid, codes,
               &scale, &zero, 1);
      const int subtracted = this->has_offsets ? 128 : zero;
      this->scales[token] = to_float(scale);
      this->offsets[token] = zero - subtracted;
      Element* const target = reinterpret_cast<Element*>(&this->parts.at(token, 0));
      for (int64_t group = 0; group < layout.groups; ++group) {
        const GroupSpan span(layout, group);
        const int32_t levels = arrange(codes + span.first_column, span.columns, zero, subtracted,
                                       target + span.first_word * kCodes);
        this->level_sums.at(token, group) = uint32_t(levels) * this->shared_zero();
      }
    }
  }

  Activations multiply(int64_t block) const {
    const Rows rows(this->layout, this->product.data, block);
    if (this->has_offsets) sum_codes<Method>(rows, *this);
    with_constant<kFewTokens>(this->tokens, [&](auto kTokens) {
      multiply_tile<Method, kTokens>(rows, *this, 0, rows.vectors->words + kWordsAhead);
    });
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

  void load_input() const {
    if (this->has_offsets) std::fill_n(this->ones.data, this->ones.items, 0x01010101);
    for_each_token_vector(*this, [&](int64_t token, const TokenVector& vector) TSX_LAMBDA {
      const Ints offset = this->has_offsets ? round_to_ints(vector.grids.zero) - 128 : Ints{};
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
        store(&this->level_sums.from(token).at(0, group),
              Words(total) * uint32_t(this->shared_zero()));
      }
    });
  }

  Activations multiply(int64_t block) const {
    const Rows rows(this->layout, this->product.data, block);
    if (this->has_offsets) sum_codes<Method>(rows, *this);
    for_each_tile<Method::kTokens>(this->tokens, [&](int64_t token, auto kTokens) {
      const uint32_t* const ahead = next_panel(this->layout, rows, token / Method::kTokens);
      multiply_tile<Method, kTokens>(rows, *this, token, ahead);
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
