// y[M, N] = quantized(x)[M, K] * weight[N, K]^T + bias, for dense codes in panels, in integers.
//
// A token is quantized to levels, which are stored as s = level + offset so that they fit a signed
// byte. Within a group the sum is exact:
//
//     sum((code - zero) * level) = sum(code * s) - zero * sum(level) - offset * sum(code)
//
// and only its product with the two scales is float. The lanes are rows of the weight, which is
// read as it is packed.
#include "panels.h"
#include "panels_methods.h"
#include "product_kernel.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int kBlockVectors = std::max(2, kPanelVectors);
constexpr int64_t kBatchBytes = 192 << 10;  // of quantized tokens, which stay in L2
constexpr int64_t kBatchTokens = 240;
constexpr int kFewTokens = 3;
constexpr int kNarrowTile = kPanelVectors == 1 ? 4 : 2;  // tokens of a tile that waits on memory
constexpr int kWordsAhead = bytes_ahead(kL2) / sizeof(uint32_t);
using Rows = RowBlock<kBlockVectors>;

// A token's terms in the correction of one group's sum: sum(level), and Winograd's cross term.
struct GroupTerms {
  uint32_t levels, cross;
};

// The bytes of one quantized token: an odd number of cache lines, so that the tokens of a tile fall
// in different cache sets.
template <class Method>
int64_t token_bytes(const Panels& layout) {
  return round_up(layout.row_words * 32 / Method::kBits * sizeof(typename Method::Element), 64) |
         64;
}

// The kernel, which holds a batch of quantized tokens.
//
// `probe` is an extra token whose products with the rows are the rows' own correction terms:
// sum(code) if it is all ones, and Winograd's cross term if it is all zeros.
template <class Method>
struct Batch : Kernel<Panels> {
  using Element = typename Method::Element;
  static constexpr int kCodes = 32 / Method::kBits;

  const GridParams& grid = product.input_grid;
  const bool has_row_terms = Method::kHasCrossTerms || (sizeof(Element) == 1 && !grid.symmetric);
  const int64_t stride = token_bytes<Method>(layout);
  char* const elements = arena.take<char>(max_tokens * stride);
  char* const probe = arena.take<char>(stride);
  GroupTerms* const terms = arena.take<GroupTerms>(max_tokens * layout.groups);
  float* const scales = arena.take<float>(max_tokens);
  float* const sums = arena.take<float>(max_tokens * Rows::kRows);
  // How often each token's sum includes the row's term.
  uint32_t* const row_factors = arena.take<uint32_t>(max_tokens);
  Words* const row_terms = arena.take<Words>(layout.groups * kBlockVectors);
  uint8_t* const codes = arena.take<uint8_t>(cols);

  void load_input() const {
    std::memset(probe, !Method::kHasCrossTerms, stride);
    for (int64_t token = 0; token < tokens; ++token) {
      const Activations input = read_token(token);
      BFloat16 scale;
      uint8_t zero;
      quantize(input.data, input.dtype, nullptr, 1, cols, cols, grid, codes, &scale, &zero, 1);
      const int subtracted = sizeof(Element) == 1 && !grid.symmetric ? 128 : zero;
      scales[token] = to_float(scale);
      row_factors[token] = Method::kHasCrossTerms ? 1 : zero - subtracted;
      Element* const target = reinterpret_cast<Element*>(elements + token * stride);
      for (int64_t group = 0; group < layout.groups; ++group) {
        const GroupSpan span(layout, group);
        terms[token * layout.groups + group] =
            arrange(codes + span.first_column, span.columns, zero, subtracted,
                    target + span.first_word * kCodes);
      }
    }
  }

  Activations multiply(int64_t block) const {
    const Rows rows(layout, product.data, block);
    if (has_row_terms) find_row_terms(rows, *this);
    multiply_block(rows, *this, 0);
    return {sums, Rows::kRows};
  }

  // Stores a group's codes in the method's order, padding its last word with level 0.
  static GroupTerms arrange(const uint8_t* __restrict codes, int64_t columns, int zero,
                            int subtracted, Element* __restrict target) {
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
    GroupTerms terms{uint32_t(-zero * columns), 0};
    for (int64_t i = 0; i < columns; ++i) terms.levels += codes[i];
    for (int64_t at = 0; Method::kHasCrossTerms && at < columns; at += kCodes) {
      terms.cross += target[at] * target[at + 2] + target[at + 1] * target[at + 3];
    }
    return terms;
  }
};

// Computes one group's uncorrected sums, for kVectors of rows and kTokens tokens. It prefetches
// the same words of the panel that begins at `ahead`.
template <class Method, int kVectors, int kTokens>
TSX_INLINE void multiply_group(const PanelRow* rows, const GroupSpan span, const char* x,
                               int64_t x_stride, const uint32_t* ahead,
                               Ints (&dot)[kTokens][kVectors]) {
  const auto for_each_sum = [](const auto& body) TSX_LAMBDA {
    unroll<kTokens>([&](auto t)
                        TSX_LAMBDA { unroll<kVectors>([&](auto v) TSX_LAMBDA { body(t, v); }); });
  };
  const auto multiply_run = [&](int64_t word, int64_t end, bool is_first) TSX_LAMBDA {
    typename Method::Partial partial[kTokens][kVectors];
    for_each_sum([&](int t, int v) TSX_LAMBDA { partial[t][v] = typename Method::Partial{}; });
    do {
      __builtin_prefetch(ahead + word * kPanelHeight, 0, kL2);
      Words codes[kVectors][Method::kParts];
      unroll<kVectors>([&](auto v) TSX_LAMBDA {
        // Vectors of one panel share a pointer, which saves the loop a register and a shift.
        const uint32_t* const panel = rows[v - v % kPanelVectors].words + word * kPanelHeight;
        const Words words = load<Words>(panel + v % kPanelVectors * kLanes);
        unroll<Method::kParts>([&](auto p) TSX_LAMBDA { codes[v][p] = Method::split(words, p); });
      });
      unroll<kTokens>([&](auto t) TSX_LAMBDA {
        Ints parts[Method::kParts];
        unroll<Method::kParts>([&](auto p) TSX_LAMBDA {
          parts[p] = splat(load<int32_t>(x + t * x_stride + 4 * (word * Method::kParts + p)));
        });
        unroll<kVectors>([&](auto v) TSX_LAMBDA {
          if constexpr (kTokens * kVectors < 4 &&
                        !Method::kHasCrossTerms) {  // too few sums to hide a multiply's latency
            auto products = Method::add(typename Method::Partial{}, codes[v], parts);
            keep_in_register(products);
            partial[t][v] = partial[t][v] + products;
          } else {
            partial[t][v] = Method::add(partial[t][v], codes[v], parts);
          }
        });
      });
    } while (++word < end);
    for_each_sum([&](int t, int v) TSX_LAMBDA {
      keep_in_register(partial[t][v]);  // or GCC 12 copies every sum on each pass of the loop
      dot[t][v] =
          is_first ? Method::widen(partial[t][v]) : dot[t][v] + Method::widen(partial[t][v]);
    });
  };
  const int64_t end = span.first_word + span.words;
  if constexpr (Method::kRun == 0) {
    multiply_run(span.first_word, end, true);
  } else {
    for_each_sum([&](int t, int v) TSX_LAMBDA { dot[t][v] = Ints{}; });
    for (int64_t word = span.first_word; word < end; word += Method::kRun) {
      multiply_run(word, std::min(end, word + Method::kRun), false);
    }
  }
}

template <class Method>
TSX_NOINLINE void find_row_terms(const Rows& block, const Batch<Method>& batch) {
  for (int vector = 0; vector < kBlockVectors; vector += kPanelVectors) {
    const PanelRow* const rows = block.vectors + vector;
    for (int64_t group = 0; group < batch.layout.groups; ++group) {
      Ints dot[1][kPanelVectors];
      multiply_group<Method>(rows, GroupSpan(batch.layout, group), batch.probe, 0,
                             rows->words + kWordsAhead, dot);
      std::memcpy(batch.row_terms + group * kBlockVectors + vector, dot, sizeof dot);
    }
  }
}

// Computes the sums of kTokens from `token` on, for kVectors of rows from `vector` on.
// Inlined into its callers, the inner loop spills its sums (GCC 12).
template <class Method, int kVectors, int kTokens>
TSX_NOINLINE void multiply_tile(const Rows& block, int vector, const Batch<Method>& batch,
                                int64_t token) {
  const Panels& layout = batch.layout;
  const PanelRow* const rows = block.vectors + vector;
  // Tiles of many tokens take turns at fetching the panels of the next block.
  constexpr int kPanels = kBlockVectors / kPanelVectors;
  const int64_t next_panel = kPanels + token / kTokens % kPanels;
  const uint32_t* const ahead =
      kTokens <= kNarrowTile ? rows->words + kWordsAhead
                             : block.vectors->words + next_panel * layout.row_words * kPanelHeight;
  Floats sums[kTokens][kVectors] = {};
  for (int64_t group = 0; group < layout.groups; ++group) {
    Ints dot[kTokens][kVectors];
    multiply_group<Method>(rows, GroupSpan(layout, group), batch.elements + token * batch.stride,
                           batch.stride, ahead, dot);
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      const Floats scale = rows[v].scale_vector(group);
      const Words zero = Words(rows[v].zero_vector(group) - Method::kCodeShift);
      const uint32_t shared_zero = rows[v].zero_code - Method::kCodeShift;
      unroll<kTokens>([&](auto t) TSX_LAMBDA {
        const GroupTerms terms = batch.terms[(token + t) * layout.groups + group];
        Words exact = Words(dot[t][v]);
        const uint32_t cross = Method::kHasCrossTerms ? terms.cross : 0;
        if (rows[v].zero_points) {
          exact -= zero * terms.levels + cross;
        } else {
          exact -= shared_zero * terms.levels + cross;
        }
        if (batch.has_row_terms) {
          const Words own = batch.row_terms[group * kBlockVectors + vector + v];
          exact -= Method::kHasCrossTerms ? own : own * batch.row_factors[token + t];
        }
        sums[t][v] += to_floats(Ints(exact)) * scale;
      });
    });
  }
  for (int t = 0; t < kTokens; ++t) {
    float* const target = batch.sums + (token + t) * Rows::kRows + vector * kLanes;
    for (int v = 0; v < kVectors; ++v)
      store(target + v * kLanes, sums[t][v] * batch.scales[token + t]);
  }
}

// Covers the tokens from `token` on with tiles of kTokens while they fit, then narrower ones.
template <class Method, int kTokens = Method::kTokens>
void multiply_block(const Rows& block, const Batch<Method>& batch, int64_t token) {
  constexpr int kVectors = kTokens <= kNarrowTile ? kPanelVectors : Method::kVectors;
  for (; token + kTokens <= batch.tokens; token += kTokens) {
    for (int vector = 0; vector < kBlockVectors; vector += kVectors) {
      multiply_tile<Method, kVectors, kTokens>(block, vector, batch, token);
    }
  }
  if constexpr (kTokens > 1) {
    multiply_block<Method, kTokens / 2>(block, batch, token);
  }
}

}  // namespace

Product integer_product(const Panels& layout, const GridParams& input_grid, const uint8_t* data,
                        int64_t tokens) {
  const int64_t work = layout.encoding.rows * layout.row_words * tokens;
  const auto make = [&](auto method) {
    using Method = decltype(method);
    const int64_t fitting = kBatchBytes / token_bytes<Method>(layout);
    return make_product<Batch<Method>>({&layout.encoding, data, work, input_grid}, tokens,
                                       std::clamp<int64_t>(fitting, 48, kBatchTokens),
                                       Method::kTokens, Rows::kRows);
  };
  if (layout.encoding.code_bits == 4) return make(Nibbles{});
  return tokens <= kFewTokens ? make(Octets{}) : make(OctetsForManyTokens{});
}

void integer_panels_linear(const Panels& layout, const GridParams& input_grid, const uint8_t* data,
                           const void* x, const void* bias, Dtype dtype, int64_t tokens, void* y,
                           int threads) {
  run_on_threads(integer_product(layout, input_grid, data, tokens), x, bias, dtype, tokens, y,
                 threads);
}

}  // namespace tsx::cpu::TSX_ISA
