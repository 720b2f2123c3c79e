// The integer product for 5 to 8 bits with one scale for each row, on x86 with no VNNI.
//
// There a product of bytes is summed in 16 bits, and widening such a sum takes a multiplier too.
// Other libraries widen after every two products, and even then either saturate or give up a bit.
// This kernel widens after four, and is exact. Four products fit whenever the token's four levels
// are small, and since a few outliers set a token's range, they nearly always are: for all but 2
// to 25% of the runs of 8 columns in DistilBERT, MiniLM and ViT, and all but 1 to 5% at 7 bits.
//
// A run that does not fit is split into two that do, as level = 16 * high + low. The low digits
// take its place, and the high ones go on a list that is multiplied afterwards. At worst that
// doubles the time.
#include "panels_tokens.h"
#include "simd_dot.h"

#if !defined(TSX_DOT) && (defined(TSX_AVX2) || defined(TSX_AVX512))

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int kRunColumns = 8, kRunWords = 2;
constexpr int kVectors = 2, kTileTokens = kRegisters / 4;
using Rows = RowBlock<kVectors>;

struct HighDigits {
  uint32_t first_word;  // times the height of a panel
  int32_t words[kRunWords];
};

struct Codes {
  Words words[kVectors][kRunWords];

  TSX_INLINE Codes(const Rows& rows, int64_t at) {
    unroll<kVectors * kRunWords>([&](auto i) TSX_LAMBDA {
      constexpr int kVector = i / kRunWords, kWithin = kVector % kPanelVectors;
      Words& own = words[kVector][i % kRunWords];
      own = load<Words>(rows.vectors[kVector - kWithin].words + at + i % kRunWords * kPanelHeight +
                        kWithin * kLanes);
      keep_in_register(own);
    });
  }

  // sums += factor * the products with one token's run.
  TSX_INLINE void add_to(Ints (&sums)[kVectors], int32_t first, int32_t second,
                         int16_t factor) const {
    Shorts partial[kVectors];
    unroll<kVectors>([&](auto v)
                         TSX_LAMBDA { partial[v] = dot_byte_pairs(words[v][0], splat(first)); });
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      sums[v] +=
          dot_shorts(partial[v] + dot_byte_pairs(words[v][1], splat(second)), Shorts{} + factor);
      keep_in_register(sums[v]);
    });
  }
};

struct SplitRuns : Kernel<Panels> {
  const int64_t runs = ceil_div(cols, kRunColumns);
  int32_t* const words =
      arena.take<int32_t>(max_tokens * runs * kRunWords);  // [vector][word][lane]
  HighDigits* const lists = arena.take<HighDigits>(max_tokens * runs);
  int32_t* const list_sizes = arena.take<int32_t>(max_tokens);
  uint32_t* const level_sums = arena.take<uint32_t>(max_tokens);
  float* const scales = arena.take<float>(max_tokens);
  float* const sums = arena.take<float>(max_tokens * Rows::kRows);

  void load_input() const {
    const int32_t limit = INT16_MAX / ((1 << layout.encoding.bits) - 1);
    for_each_token_vector(*this, [&](int64_t token, const TokenVector& vector) TSX_LAMBDA {
      int32_t sizes[kLanes] = {};
      Ints total{};
      for (int64_t run = 0; run < runs; ++run) {
        Ints levels[kRunColumns], high[kRunColumns];
        vector.read_levels(run * kRunColumns, cols - run * kRunColumns, levels);
        const Ints is_split = exceeds(levels, limit, total);
        unroll<kRunColumns>([&](auto i) TSX_LAMBDA {
          high[i] = levels[i] >> 4;
          levels[i] &= ~is_split | 15;
        });
        int32_t* const target = words + token * runs * kRunWords + run * kRunWords * kLanes;
        store(target, join<int8_t>(levels)), store(target + kLanes, join<int8_t>(levels + 4));
        int32_t digits[kRunWords][kLanes];
        store(digits[0], join<int8_t>(high)), store(digits[1], join<int8_t>(high + 4));
        for (uint32_t lanes = true_lanes(is_split); lanes; lanes &= lanes - 1) {
          const int lane = __builtin_ctz(lanes);
          lists[(token + lane) * runs + sizes[lane]++] = {uint32_t(run * kRunWords * kPanelHeight),
                                                          {digits[0][lane], digits[1][lane]}};
        }
      }
      store(list_sizes + token, load<Ints>(sizes));
      store(level_sums + token, total);
      store(scales + token, vector.grids.scale);
    });
  }

  // Whether a level does not fit a byte, or those of one sign that meet in a 16-bit sum add up to
  // more than `limit`. Also adds the levels to `total`.
  static TSX_INLINE Ints exceeds(const Ints (&levels)[kRunColumns], int32_t limit, Ints& total) {
    Ints all_sizes{}, twice_worst{};
    unroll<2>([&](auto half) TSX_LAMBDA {
      Ints sum{}, size{};
      unroll<4>([&](auto i) TSX_LAMBDA {
        const Ints level = levels[i / 2 * 4 + 2 * half + i % 2];
        sum += level, size += max(level, -level), all_sizes |= max(level, -level);
      });
      total += sum, twice_worst = max(twice_worst, size + max(sum, -sum));
    });
    return (twice_worst > 2 * limit) | (all_sizes > INT8_MAX);
  }

  Activations multiply(int64_t block) const {
    const Rows rows(layout, product.data, block);
    for_each_tile<kTileTokens>(tokens, [&](int64_t token, auto kTokens) {
      multiply_tile<kTokens>(rows, token, next_panel(layout, rows, token / kTileTokens));
    });
    return {sums, Rows::kRows};
  }

  // A row of an odd number of words is read one word past its end, and that is multiplied by zero.
  template <int kTokens>
  TSX_NOINLINE void multiply_tile(const Rows& shared, int64_t token, const uint32_t* ahead) const {
    const Rows rows = shared;
    const int32_t* x = words + token / kLanes * kLanes * runs * kRunWords + token % kLanes;
    const int64_t end = runs * kRunWords * kPanelHeight;
    Ints dot[kTokens][kVectors] = {};
    for (int64_t at = 0; at < end; at += kRunWords * kPanelHeight, x += kRunWords * kLanes) {
      __builtin_prefetch(ahead + at, 0, kL2), __builtin_prefetch(ahead + at + kPanelHeight, 0, kL2);
      const Codes codes(rows, at);
      unroll<kTokens>([&](auto t) TSX_LAMBDA { codes.add_to(dot[t], x[t], x[kLanes + t], 1); });
    }
    unroll<kTokens>([&](auto t) TSX_LAMBDA {
      const HighDigits* entry = lists + (token + t) * runs;
      for (const HighDigits* const last = entry + list_sizes[token + t]; entry < last; ++entry) {
        Codes(rows, entry->first_word).add_to(dot[t], entry->words[0], entry->words[1], 16);
      }
      unroll<kVectors>([&](auto v) TSX_LAMBDA {
        const Words exact =
            Words(dot[t][v]) - Words(rows.vectors[v].zero_vector(0)) * level_sums[token + t];
        store(sums + (token + t) * Rows::kRows + v * kLanes,
              to_floats(Ints(exact)) * rows.vectors[v].scale_vector(0) * scales[token + t]);
      });
    });
  }
};

}  // namespace

Product whole_rows_product(const Product& product, int64_t tokens) {
  return make_product<SplitRuns>(product, tokens, batch_limit(product.encoding->cols), kLanes,
                                 Rows::kRows);
}

}  // namespace tsx::cpu::TSX_ISA

#endif
