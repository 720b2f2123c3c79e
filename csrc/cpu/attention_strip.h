// One head's attention for a strip of queries, in float32. Encoders and decoders share it.
//
// The lanes are queries. Keys and values are broadcast, so softmax runs down the lanes and never
// across them:
//
//     scores[key][query] = the sum over d of keys[key][d] * queries[d][query]
//     result[d][query]   = the sum over key of values[key][d] * 2^(scores[key][query] - highest)
//
// Both products are bound by arithmetic. Only one strip's scores exist at a time.
#pragma once

#include <limits>

#include "elementwise.h"
#include "float_tiles.h"
#include "products.h"
#include "scratch.h"

namespace tsx::cpu::TSX_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Scores are in units of log 2, and so is `cap`.
TSX_INLINE Floats apply_soft_cap(Floats scores, float cap) {
  return cap * tanh(scores * (1 / cap));
}

struct Strip {
  const Attention& attention;
  float* queries;            // [d][query], and then the results
  float* scores;             // [key][query]
  Activations keys, values;  // float32, in either order
  int64_t key_count;
  // The keys that each query sees. One that sees none has a result of zero.
  alignas(64) int32_t first_keys[kStripTokens], end_keys[kStripTokens];
  Activations score_bias;  // token-major [queries, keys], or with null data

  Strip(const Attention& own, Arena& arena, int64_t most_keys)
      : attention(own),
        queries(arena.take<float>((own.head_size + kMostTileRows) * kStripTokens + kLanes)),
        scores(arena.take<float>((most_keys + kMostTileRows) * kStripTokens)),
        score_bias{} {}

  template <int kVectors>
  TSX_NOINLINE void attend(int64_t query_count) const {
    find_scores<kVectors>(query_count);
    hide_keys<kVectors>(query_count);
    float factors[kVectors * kLanes];
    exponentiate<kVectors>(factors);
    weigh_values<kVectors>(factors);
  }

 private:
  static int64_t key_stride(const Activations x) { return x.is_feature_major ? 1 : x.stride; }
  static int64_t feature_stride(const Activations x) { return x.is_feature_major ? x.stride : 1; }

  // Calls body(vector, address) for each of a key's vectors of scores.
  template <int kVectors, class Body>
  TSX_INLINE void for_each_score(int64_t first_key, int64_t end_key, const Body& body) const {
    float* own = scores + first_key * kVectors * kLanes;
    for (int64_t key = first_key; key < end_key; ++key, own += kVectors * kLanes) {
      unroll<kVectors>([&](auto v) TSX_LAMBDA { body(key, v, own + v * kLanes); });
    }
  }

  template <int kVectors>
  TSX_INLINE void find_scores(int64_t query_count) const {
    constexpr int kWidth = kVectors * kLanes, kRows = tile_rows(kVectors);
    const int64_t size = attention.head_size, count = key_count;
    // Lanes past the last query hold other tokens, and are cleared.
    for (int64_t d = 0; d < size; ++d) {
      unroll<kVectors>([&](auto v) TSX_LAMBDA {
        float* const query = queries + d * kWidth + v * kLanes;
        const Floats scaled = load_floats(query) * (attention.scale * kLog2OfE);
        store(query, lane_numbers() < int32_t(query_count - v * kLanes) ? scaled : Floats{});
      });
    }
    const bool has_bias = score_bias.data;
    if (has_bias) to_feature_major(score_bias, {scores, kWidth, true}, query_count, count);
    for (int64_t key = 0; key < count; key += kRows) {
      Floats sums[kRows][kVectors] = {};
      multiply_floats(static_cast<const float*>(keys.data) + key * key_stride(keys), count - key,
                      key_stride(keys), feature_stride(keys), queries, size, sums);
      float* const own = scores + key * kWidth;
      for_each_sum(sums, [&](int r, int v, Floats sum) TSX_LAMBDA {
        float* const score = own + r * kWidth + v * kLanes;
        store(score, has_bias ? sum + load_floats(score) * kLog2OfE : sum);
      });
    }
    if (const float cap = attention.soft_cap * kLog2OfE) {
      for_each_score<kVectors>(0, count, [&](int64_t, int, float* score) TSX_LAMBDA {
        store(score, apply_soft_cap(load_floats(score), cap));
      });
    }
  }

  // Only the keys at either end can be hidden from some query.
  template <int kVectors>
  TSX_INLINE void hide_keys(int64_t query_count) const {
    const auto hide = [&](int32_t key, int v, float* score) TSX_LAMBDA {
      const Ints is_seen =
          (load<Ints>(first_keys + v * kLanes) <= key) & (key < load<Ints>(end_keys + v * kLanes));
      store(score, is_seen ? load_floats(score) : splat(-kInfinity));
    };
    for_each_score<kVectors>(0, *std::max_element(first_keys, first_keys + query_count), hide);
    for_each_score<kVectors>(*std::min_element(end_keys, end_keys + query_count), key_count, hide);
  }

  // Leaves the shares of softmax undivided, and writes the factors that would finish them.
  template <int kVectors>
  TSX_INLINE void exponentiate(float* factors) const {
    Floats highest[kVectors], total[kVectors] = {};
    unroll<kVectors>([&](auto v) TSX_LAMBDA { highest[v] = splat(-largest(0.0f)); });
    for_each_score<kVectors>(0, key_count, [&](int64_t, int v, float* score) TSX_LAMBDA {
      highest[v] = max(highest[v], load_floats(score));
    });
    for_each_score<kVectors>(0, key_count, [&](int64_t, int v, float* score) TSX_LAMBDA {
      const Floats share = exp2(load_floats(score) - highest[v]);
      total[v] += share;
      store(score, share);
    });
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      store(factors + v * kLanes, total[v] == 0 ? Floats{} : 1 / total[v]);
    });
  }

  // A long sequence goes in stretches of keys, whose values and shares stay in L1.
  template <int kVectors>
  TSX_INLINE void weigh_values(const float* factors) const {
    constexpr int kWidth = kVectors * kLanes, kRows = tile_rows(kVectors);
    const int64_t size = attention.head_size, stretch = key_count > 256 ? 64 : 256;
    int64_t key = 0;
    do {
      const int64_t count = std::min(stretch, key_count - key);
      for (int64_t d = 0; d < size; d += kRows) {
        Floats sums[kRows][kVectors] = {};
        multiply_floats(static_cast<const float*>(values.from(key, d).data), size - d,
                        feature_stride(values), key_stride(values), scores + key * kWidth, count,
                        sums);
        float* const own = queries + d * kWidth;
        for_each_sum(sums, [&](int r, int v, Floats sum) TSX_LAMBDA {
          float* const result = own + r * kWidth + v * kLanes;
          store(result,
                sum * load_floats(factors + v * kLanes) + (key ? load_floats(result) : Floats{}));
        });
      }
    } while ((key += stretch) < key_count);
  }
};

}  // namespace tsx::cpu::TSX_ISA
