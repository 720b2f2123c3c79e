// y[M, N] = rounded(x)[M, K] * weight[N, K]^T + bias, for dense codes in panels, in integers.
//
// A token is rounded to levels, which are stored as s = level + offset so that they fit a signed
// byte. Within a group the sum is exact:
//
//     sum((code - zero) * level) = sum(code * s) - zero * sum(level) - offset * sum(code)
//
// and only its product with the two scales is float. The lanes are rows of the weight, which is
// read as it is packed. A unit of work is one batch of tokens by one block of rows.
#include "integer_products.h"
#include "panels.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int kBlockVectors = std::max(2, kPanelVectors);
constexpr int64_t kBatchBytes = 192 << 10;  // of rounded tokens, which stay in L2
constexpr int64_t kBatchTokens = 240;
constexpr int kFewTokens = 3;
constexpr int kNarrowTile = kPanelVectors == 1 ? 4 : 2;  // tokens of a tile that waits on memory
constexpr int kWordsAhead = bytes_ahead(kL2) / sizeof(uint32_t);
using Block = RowBlock<kBlockVectors>;

// What a token brings to a group's corrections.
struct GroupTerms {
  uint32_t levels, cross;
};

// A batch of rounded tokens. The probe is one more, whose products with the rows are
// their own terms, sum(code) for a token of ones and the cross term for a token of zeros.
template <class Method>
class Batch {
 public:
  using Element = typename Method::Element;
  static constexpr int kCodes = 32 / Method::kBits;

  static int64_t token_bytes(const Panels& layout) {
    // An odd number of cache lines, so that the tokens of a tile fall in different sets.
    return round_up(layout.row_words * kCodes * sizeof(Element), 64) | 64;
  }

  Batch(const Panels& layout, int64_t capacity) : stride(token_bytes(layout)), layout_(layout) {
    const auto for_each_array = [&](const auto& body) {
      body(elements, capacity * stride);
      body(probe, stride);
      body(terms, capacity * layout.groups);
      body(scales, capacity);
      body(sums, capacity * Block::kRows);
      body(row_factors, capacity);
      body(row_terms, layout.groups * kBlockVectors);
      body(codes_, layout.encoding.cols);
    };
    int64_t nbytes = 0;
    for_each_array(
        [&](auto*& array, int64_t count) { nbytes += round_up(count * sizeof *array, 64); });
    char* next = scratch<char>(nbytes);
    for_each_array([&](auto*& array, int64_t count) {
      array = reinterpret_cast<std::decay_t<decltype(array)>>(next);
      next += round_up(count * sizeof *array, 64);
    });
    std::memset(probe, !Method::kHasCrossTerms, stride);
  }

  void round(int64_t token, const void* x, Dtype dtype, const Rounding& rounding) {
    const int64_t cols = layout_.encoding.cols;
    BFloat16 scale;
    uint8_t zero;
    quantize(x, dtype, nullptr, 1, cols, cols, rounding, codes_, &scale, &zero, 1);
    const int subtracted = sizeof(Element) == 1 && !rounding.symmetric ? 128 : zero;
    scales[token] = to_float(scale);
    row_factors[token] = Method::kHasCrossTerms ? 1 : zero - subtracted;
    for (int64_t group = 0; group < layout_.groups; ++group) {
      const GroupSpan span(layout_, group);
      Element* const target =
          reinterpret_cast<Element*>(elements + token * stride) + span.first_word * kCodes;
      terms[token * layout_.groups + group] =
          arrange(codes_ + span.first_column, span.columns, zero, subtracted, target);
    }
  }

  const int64_t stride;
  char *elements, *probe;
  GroupTerms* terms;
  float *scales, *sums;
  uint32_t* row_factors;  // how often a token's sum includes the row's term
  Words* row_terms;

 private:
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

  const Panels& layout_;
  uint8_t* codes_;
};

// The uncorrected sums of one group, for kVectors of rows and kTokens tokens. Meanwhile it fetches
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
        const Words words = rows[v].word_vector(word);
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
          keep_in_register(partial[t][v]);
        });
      });
    } while (++word < end);
    for_each_sum([&](int t, int v) TSX_LAMBDA {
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
void find_row_terms(const Panels& layout, const Block& block, const Batch<Method>& batch) {
  for (int vector = 0; vector < kBlockVectors; vector += kPanelVectors) {
    const PanelRow* const rows = block.vectors + vector;
    for (int64_t group = 0; group < layout.groups; ++group) {
      Ints dot[1][kPanelVectors];
      multiply_group<Method>(rows, GroupSpan(layout, group), batch.probe, 0,
                             rows->words + kWordsAhead, dot);
      std::memcpy(batch.row_terms + group * kBlockVectors + vector, dot, sizeof dot);
    }
  }
}

// The sums of kTokens from `token` on, for kVectors of the block's rows from `vector` on.
template <class Method, int kVectors, int kTokens>
void multiply_tile(const Panels& layout, const Block& block, int vector, const Batch<Method>& batch,
                   int64_t token, bool has_row_terms) {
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
        if (rows[v].zero_points) {
          exact -= zero * terms.levels + terms.cross;
        } else {
          exact -= shared_zero * terms.levels + terms.cross;
        }
        if (has_row_terms) {
          const Words own = batch.row_terms[group * kBlockVectors + vector + v];
          exact -= Method::kHasCrossTerms ? own : own * batch.row_factors[token + t];
        }
        sums[t][v] += to_floats(Ints(exact)) * scale;
      });
    });
  }
  for (int t = 0; t < kTokens; ++t) {
    float* const target = batch.sums + (token + t) * Block::kRows + vector * kLanes;
    for (int v = 0; v < kVectors; ++v)
      store(target + v * kLanes, sums[t][v] * batch.scales[token + t]);
  }
}

// Tiles of kTokens for as long as they fit, then narrower ones.
template <class Method, int kTokens = Method::kTokens>
void multiply_block(const Panels& layout, const Block& block, const Batch<Method>& batch,
                    int64_t token, int64_t tokens, bool has_row_terms) {
  constexpr int kVectors = kTokens <= kNarrowTile ? kPanelVectors : Method::kVectors;
  for (; token + kTokens <= tokens; token += kTokens) {
    for (int vector = 0; vector < kBlockVectors; vector += kVectors) {
      multiply_tile<Method, kVectors, kTokens>(layout, block, vector, batch, token, has_row_terms);
    }
  }
  if constexpr (kTokens > 1) {
    multiply_block<Method, kTokens / 2>(layout, block, batch, token, tokens, has_row_terms);
  }
}

template <class Method>
void multiply(const Panels& layout, const Rounding& rounding, const uint8_t* data, const void* x,
              const void* bias, Dtype dtype, int64_t tokens, void* y, int threads) {
  const int64_t rows = layout.encoding.rows, cols = layout.encoding.cols;
  const int64_t most =
      std::clamp<int64_t>(kBatchBytes / Batch<Method>::token_bytes(layout), 48, kBatchTokens);
  const int64_t size = round_up(ceil_div(tokens, ceil_div(tokens, most)), Method::kTokens);
  const int64_t blocks = ceil_div(rows, Block::kRows);
  const bool has_row_terms =
      Method::kHasCrossTerms || (sizeof(typename Method::Element) == 1 && !rounding.symmetric);
  parallel_for(ceil_div(tokens, size) * blocks, threads, [&](int64_t begin, int64_t end) {
    Batch<Method> batch(layout, size);
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t first = unit / blocks * size, count = std::min(size, tokens - first);
      for (int64_t token = 0; (unit == begin || unit % blocks == 0) && token < count; ++token) {
        const int64_t at = (first + token) * cols * (dtype == Dtype::kFloat32 ? 4 : 2);
        batch.round(token, static_cast<const char*>(x) + at, dtype, rounding);
      }
      const Block block(layout, data, unit % blocks);
      if (has_row_terms) find_row_terms(layout, block, batch);
      multiply_block(layout, block, batch, 0, count, has_row_terms);
      with_dtype(dtype, [&](auto type) {
        using T = decltype(type);
        Block::write(batch.sums, count, unit % blocks, rows, static_cast<const T*>(bias),
                     static_cast<T*>(y) + first * rows);
      });
    }
  });
}

}  // namespace

#ifdef TSX_DOT
#define integer_linear integer_linear_with_dot
#endif

void integer_linear(const Panels& layout, const Rounding& rounding, const uint8_t* data,
                    const void* x, const void* bias, Dtype dtype, int64_t tokens, void* y,
                    int threads) {
  if (tokens == 0) return;
  const auto method = layout.encoding.code_bits == 4 ? multiply<Nibbles>
                      : tokens <= kFewTokens         ? multiply<Octets>
                                                     : multiply<OctetsForManyTokens>;
  method(layout, rounding, data, x, bias, dtype, tokens, y,
         threads_for(layout.encoding.rows * layout.row_words * tokens, threads));
}

}  // namespace tsx::cpu::TSX_ISA
