// y[M, N] = x[M, K] * weight[N, K]^T + bias, for dense codes in panels, accumulated in float.
// The lanes are rows of the weight.
//
// Few tokens are bound by decoding, so that takes two instructions a code, and each group's scale
// is applied once:  sum(weight * x) = scale * sum((code - zero) * x). The cheaper
// sum(code * x) - zero * sum(x) loses precision to cancellation when one activation is very large.
//
// Many tokens are bound by arithmetic: a stretch of columns is decoded into cache once, and an
// ordinary register-tiled product runs over it.
#include "panels.h"
#include "product_kernel.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// The register tile: its sums, one row of weights and a broadcast fill the register file.
constexpr int kBlockVectors = kRegisters == 32 ? 4 : 2;
constexpr int kBlockRows = kBlockVectors * kLanes;
constexpr int64_t kTileTokens = 6;

constexpr int kFewTokens = kPanelVectors == 1 ? 8 : 4;
constexpr int64_t kBatchTokens = 32 * kTileTokens;   // decoding is then 2% of the arithmetic
constexpr int64_t kStretch = 4096 / kBlockRows * 2;  // columns decoded at once

// Copies the first token of x as floats, with each group padded by zeros to whole words. Writes up
// to a vector past the end.
void pad_groups(const Panels& layout, const Activations x, float* padded) {
  const int codes = 32 / layout.encoding.code_bits;
  for (int64_t group = 0; group < layout.groups; ++group) {
    const GroupSpan span(layout, group);
    float* const target = padded + span.first_word * codes;
    std::fill(target + span.columns, target + span.words * codes, 0.0f);
    copy_as_floats(x.from(0, span.first_column), span.columns, target);
  }
}

// ---- Few tokens ---------------------------------------------------------------------------------

// Half a word becomes the low mantissa bits of the float 2^23. Masking one code there, and taking
// away the same float with the zero point in its place, needs neither a shift nor a conversion:
//
//     0x4b00 | c3 c2 c1 c0   ->   0x4b00 | 0 c2 0 0   ->   (c2 - zero) * 2^8
//
// The activations are divided by that power of two beforehand.
constexpr uint32_t kTwoTo23 = 0x4b000000;

constexpr int kFewVectors = std::min(kBlockVectors, kPanelVectors);
using FewBlock = RowBlock<kFewVectors>;

template <int kBits, int kTokens>
TSX_NOINLINE void multiply_codes(const Panels& layout, const FewBlock& block, const float* x,
                                 int64_t x_stride, float* __restrict sums) {
  constexpr int kCodes = 32 / kBits, kHalf = kCodes / 2;
  // Fewer than four sums would wait on the latency of a multiply-add.
  constexpr int kChains = ceil_div(4, kTokens * kFewVectors);
  std::fill_n(sums, kTokens * FewBlock::kRows, 0.0f);
  for (int64_t group = 0; group < layout.groups; ++group) {
    const GroupSpan span(layout, group);
    Floats zeros[kFewVectors][kHalf], dot[kTokens][kFewVectors][kChains] = {};
    unroll<kFewVectors>([&](auto v) TSX_LAMBDA {
      const Words zero = Words(block.vectors[v].zero_vector(group));
      unroll<kHalf>([&](auto i) TSX_LAMBDA { zeros[v][i] = Floats(zero << i * kBits | kTwoTo23); });
    });
    for (int64_t word = span.first_word; word < span.first_word + span.words; ++word) {
      prefetch_ahead(block.vectors->words + word * kPanelHeight, 1);
      unroll<2>([&](auto upper) TSX_LAMBDA {
        Words halves[kFewVectors];
        unroll<kFewVectors>([&](auto v) TSX_LAMBDA {
          const Words words = block.vectors[v].word_vector(word);
          halves[v] = (upper ? words >> 16 : words) | kTwoTo23;
          keep_in_register(halves[v]);
        });
        unroll<kHalf>([&](auto i) TSX_LAMBDA {
          constexpr uint32_t kField = ((1 << kBits) - 1) << i * kBits | kTwoTo23;
          unroll<kFewVectors>([&](auto v) TSX_LAMBDA {
            const Floats level = Floats(halves[v] & kField) - zeros[v][i];
            unroll<kTokens>([&](auto t) TSX_LAMBDA {
              dot[t][v][(upper * kHalf + i) % kChains] +=
                  level * x[t * x_stride + word * kCodes + upper * kHalf + i];
            });
          });
        });
      });
    }
    unroll<kFewVectors>([&](auto v) TSX_LAMBDA {
      const Floats scale = block.vectors[v].scale_vector(group);
      unroll<kTokens>([&](auto t) TSX_LAMBDA {
        Floats total = dot[t][v][0];
        unroll<kChains - 1>([&](auto chain) TSX_LAMBDA { total += dot[t][v][chain + 1]; });
        float* const sum = sums + t * FewBlock::kRows + v * kLanes;
        store(sum, load_floats(sum) + scale * total);
      });
    });
  }
}

struct FewTokens : Kernel<Panels> {
  const int64_t columns = layout.row_words * (32 / layout.encoding.code_bits);
  const int64_t stride = columns + kLanes;
  float* const sums = arena.take<float>(max_tokens * FewBlock::kRows);
  float* const activations = arena.take<float>(max_tokens * stride);
  uint32_t* const room = arena.take<uint32_t>(FewBlock::words_of_room(layout));

  void load_input() const {
    // Each column is divided by the power of two that its code will carry.
    const Floats factors = from_lanes<Floats>(
        [&](int lane) { return 1.0f / float(1 << lane * layout.encoding.code_bits % 16); });
    for (int64_t token = 0; token < tokens; ++token) {
      float* const own = activations + token * stride;
      pad_groups(layout, read_token(token), own);
      for (float* at = own; at < own + columns; at += kLanes) store(at, load_floats(at) * factors);
    }
  }

  Activations multiply(int64_t block) const {
    const FewBlock rows = FewBlock(layout, product.data, block).widened(layout, room);
    with_code_bits(layout.encoding, [&](auto kBits) {
      with_constant<kFewTokens>(tokens, [&](auto kTokens) {
        multiply_codes<kBits, kTokens>(layout, rows, activations, stride, sums);
      });
    });
    return {sums, FewBlock::kRows};
  }
};

// ---- Many tokens --------------------------------------------------------------------------------

// Decodes words [begin, end) of a block of rows into weights[column][kBlockRows].
template <int kBits>
TSX_NOINLINE void decode_stretch(const Panels& layout, const RowBlock<kBlockVectors>& block,
                                 int64_t begin, int64_t end, float* __restrict weights) {
  constexpr int kCodes = 32 / kBits;
  for (int64_t word = begin, group = begin / layout.group_words; word < end; ++group) {
    const int64_t stop = std::min(end, (group + 1) * layout.group_words);
    for (int v = 0; v < kBlockVectors; ++v) {
      const PanelRow rows = block.vectors[v];
      const Floats scale = rows.scale_vector(group);
      const Floats offset = to_floats(rows.zero_vector(group)) * scale;
      for (int64_t at = word; at < stop; ++at) {
        const Words words = rows.word_vector(at);
        __builtin_prefetch(rows.words + (at + end - begin) * kPanelHeight, 0, kL2);
        float* const target = weights + (at - begin) * kCodes * kBlockRows + v * kLanes;
        unroll<kCodes>([&](auto i) TSX_LAMBDA {
          const Ints code = Ints(words >> (i * kBits)) & ((1 << kBits) - 1);
          store(target + i * kBlockRows, to_floats(code) * scale - offset);
        });
      }
    }
    word = stop;
  }
}

// sums[kTokens][kBlockRows] += x[kTokens][kStretch] * weights[columns][kBlockRows]
template <int kTokens>
TSX_NOINLINE void multiply_tile(const float* weights, const float* x, int64_t columns,
                                float* sums) {
  Floats sum[kTokens][kBlockVectors];
  const auto for_each_sum = [&](const auto& body) TSX_LAMBDA {
    unroll<kTokens>(
        [&](auto t) TSX_LAMBDA { unroll<kBlockVectors>([&](auto v) TSX_LAMBDA { body(t, v); }); });
  };
  for_each_sum([&](int t, int v)
                   TSX_LAMBDA { sum[t][v] = load_floats(sums + t * kBlockRows + v * kLanes); });
  int64_t column = 0;
  do {
    Floats weight[kBlockVectors];
    unroll<kBlockVectors>([&](auto v) TSX_LAMBDA {
      weight[v] = load_floats(weights + column * kBlockRows + v * kLanes);
    });
    __builtin_prefetch(x + kTileTokens * (kStretch + column));  // the next tile
    for_each_sum([&](int t, int v)
                     TSX_LAMBDA { sum[t][v] += weight[v] * x[t * kStretch + column]; });
  } while (++column < columns);
  for_each_sum([&](int t, int v)
                   TSX_LAMBDA { store(sums + t * kBlockRows + v * kLanes, sum[t][v]); });
}

struct ManyTokens : Kernel<Panels> {
  const int64_t codes = 32 / layout.encoding.code_bits;
  const int64_t columns = layout.row_words * codes, padded = round_up(columns, kStretch);
  float* const weights = arena.take<float>(kStretch * kBlockRows);
  float* const sums = arena.take<float>(max_tokens * kBlockRows);
  float* const activations = arena.take<float>(max_tokens * padded);  // [stretch][token][kStretch]
  float* const one_token = arena.take<float>(padded + kLanes);
  uint32_t* const room = arena.take<uint32_t>(RowBlock<kBlockVectors>::words_of_room(layout));

  void load_input() const {
    for (int64_t token = 0; token < tokens; ++token) {
      pad_groups(layout, read_token(token), one_token);
      for (int64_t at = 0; at < columns; at += kStretch) {
        std::copy_n(one_token + at, kStretch, activations + at * tokens + token * kStretch);
      }
    }
  }

  Activations multiply(int64_t block) const {
    const auto rows = RowBlock<kBlockVectors>(layout, product.data, block).widened(layout, room);
    std::fill_n(sums, tokens * kBlockRows, 0.0f);
    for (int64_t at = 0; at < columns; at += kStretch) {
      const int64_t size = std::min(kStretch, columns - at);
      with_code_bits(layout.encoding, [&](auto kBits) {
        decode_stretch<kBits>(layout, rows, at / codes, (at + size) / codes, weights);
      });
      for (int64_t token = 0; token < tokens; token += kTileTokens) {
        const float* const input = activations + at * tokens + token * kStretch;
        with_constant<kTileTokens>(std::min(kTileTokens, tokens - token), [&](auto kTokens) {
          multiply_tile<kTokens>(weights, input, size, sums + token * kBlockRows);
        });
      }
    }
    return {sums, kBlockRows};
  }
};

}  // namespace

Product panels_product(const Panels& layout, const uint8_t* data, int64_t tokens) {
  const Product product{&layout.encoding, data, layout.encoding.rows * layout.row_words * tokens};
  return tokens <= kFewTokens
             ? make_product<FewTokens>(product, tokens, kFewTokens, 1, FewBlock::kRows)
             : make_product<ManyTokens>(product, tokens, kBatchTokens, kTileTokens, kBlockRows);
}

void panels_linear(const Panels& layout, const uint8_t* data, const void* x, const void* bias,
                   Dtype dtype, int64_t tokens, void* y, int threads) {
  run_on_threads(panels_product(layout, data, tokens), x, bias, dtype, tokens, y, threads);
}

}  // namespace tsx::cpu::TSX_ISA
