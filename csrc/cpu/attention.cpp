// One head's attention over one sequence, in float32.
//
// The lanes are queries, a strip at a time. Keys and values are broadcast, so softmax runs down the
// lanes and never across them:
//
//     scores[key][query] = the sum over d of keys[d][key] * queries[d][query]
//     result[d][query]   = the sum over key of values[d][key] * 2^(scores[key][query] - highest)
//
// Both products are bound by arithmetic. Only one strip's scores exist at a time, and keys that no
// query of the strip may see are never touched.
#include <limits>

#include "block_steps.h"
#include "elementwise.h"
#include "float_tiles.h"
#include "scratch.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Arrays {
  Arena arena;
  int64_t size, key_count;
  // An odd number of cache lines, so that the features of a key fall in different cache sets.
  int64_t stride = round_up(key_count + std::max(kLanes, kMostTileRows), 16) | 16;
  float* keys = arena.take<float>(size * stride);
  float* values = arena.take<float>(size * stride);
  float* strip = arena.take<float>((size + kMostTileRows) * kStripTokens + kLanes);
  float* scores = arena.take<float>((key_count + kMostTileRows) * kStripTokens);
};

// Copies the head's features from `feature` on, for some tokens of its sequence. It writes whole
// vectors, as far as `stride` has room for them.
TSX_NOINLINE void gather(const Head& head, int64_t feature, int64_t first, int64_t tokens,
                         float* target, int64_t stride) {
  head.projections.for_each_piece(
      head.first_token + first, tokens, [&](Activations piece, int64_t done, int64_t count) {
        const float* source = static_cast<const float*>(piece.from(0, feature).data);
        const int64_t whole = done + round_up(count, kLanes) <= stride ? count : count - kLanes + 1;
        for (int64_t d = 0; d < head.size; ++d, source += piece.stride) {
          float* const own = target + d * stride + done;
          int64_t at = 0;
          for (; at < whole; at += kLanes) store(own + at, load_floats(source + at));
          copy_few(source + at, count - at, own + at);
        }
      });
}

// Writes a strip over its queries. The tokens beside it may be another thread's.
TSX_NOINLINE void scatter(const Head& head, int64_t first, int64_t tokens, const float* strip,
                          int64_t stride) {
  head.projections.for_each_piece(
      head.first_token + first, tokens, [&](Activations piece, int64_t done, int64_t count) {
        float* target = static_cast<float*>(piece.from(0, head.query).data);
        for (int64_t d = 0; d < head.size; ++d, target += piece.stride) {
          const float* const own = strip + d * stride + done;
          if (count < kLanes) copy_few(own, count, target);
          for (int64_t at = 0; at < count && count >= kLanes; at += kLanes) {
            const int64_t inside = std::min(at, count - kLanes);
            store(target + inside, load_floats(own + inside));
          }
        }
      });
}

// Replaces the queries in `arrays.strip`, the first of which is token `first`, by their results.
template <int kVectors>
TSX_NOINLINE void attend_strip(const Head& head, const Arrays arrays, int64_t first,
                               int64_t queries) {
  constexpr int kWidth = kVectors * kLanes, kRows = tile_rows(kVectors);
  const int64_t keys =
      head.is_causal ? std::min(arrays.key_count, first + queries) : arrays.key_count;
  float* const scores = arrays.scores;
  const auto score_at = [&](int64_t key, int v)
                            TSX_LAMBDA { return scores + key * kWidth + v * kLanes; };

  // Scores are in units of log 2. Lanes past the last query hold other tokens, and are cleared.
  for (int64_t d = 0; d < head.size; ++d) {
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      float* const query = arrays.strip + d * kWidth + v * kLanes;
      const Floats scaled = load_floats(query) * (head.scale * kLog2OfE);
      store(query, lane_numbers() < int32_t(queries - v * kLanes) ? scaled : Floats{});
    });
  }
  const bool has_bias = head.score_bias.data;
  if (has_bias) {
    to_feature_major(head.score_bias.from(first, head.span.first_key), {scores, kWidth, true},
                     queries, keys);
  }
  for (int64_t key = 0; key < keys; key += kRows) {
    Floats sums[kRows][kVectors] = {};
    multiply_floats(arrays.keys + key, kRows, 1, arrays.stride, arrays.strip, head.size, sums);
    for_each_sum(sums, [&](int r, int v, Floats sum) TSX_LAMBDA {
      float* const score = score_at(key + r, v);
      store(score, has_bias ? sum + load_floats(score) * kLog2OfE : sum);
    });
  }
  for (int64_t key = first + 1; head.is_causal && key < keys; ++key) {
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      const Ints is_later = lane_numbers() < int32_t(key - first - v * kLanes);
      store(score_at(key, v), is_later ? splat(-kInfinity) : load_floats(score_at(key, v)));
    });
  }

  Floats highest[kVectors], total[kVectors] = {};
  unroll<kVectors>([&](auto v) TSX_LAMBDA { highest[v] = splat(-kInfinity); });
  for (int64_t key = 0; key < keys; ++key) {
    unroll<kVectors>(
        [&](auto v) TSX_LAMBDA { highest[v] = max(highest[v], load_floats(score_at(key, v))); });
  }
  for (int64_t key = 0; key < keys; ++key) {
    unroll<kVectors>([&](auto v) TSX_LAMBDA {
      const Floats share = exp2(load_floats(score_at(key, v)) - highest[v]);
      total[v] += share;
      store(score_at(key, v), share);
    });
  }
  float inverse[kWidth];
  unroll<kVectors>([&](auto v) TSX_LAMBDA { store(inverse + v * kLanes, 1 / total[v]); });

  for (int64_t d = 0; d < head.size; d += kRows) {
    Floats sums[kRows][kVectors] = {};
    multiply_floats(arrays.values + d * arrays.stride, head.size - d, arrays.stride, 1, scores,
                    keys, sums);
    for_each_sum(sums, [&](int r, int v, Floats sum) TSX_LAMBDA {
      store(arrays.strip + (d + r) * kWidth + v * kLanes, sum * load_floats(inverse + v * kLanes));
    });
  }
}

}  // namespace

int64_t attention_scratch_bytes(int64_t head_size, int64_t keys) {
  return Arrays{{0}, head_size, keys}.arena.next;
}

void attend(const Head& head, void* scratch) {
  const TokenSpan span = head.span;
  const Arrays arrays{
      {reinterpret_cast<uintptr_t>(scratch)}, head.size, span.end_key - span.first_key};
  gather(head, head.key, span.first_key, arrays.key_count, arrays.keys, arrays.stride);
  gather(head, head.value, span.first_key, arrays.key_count, arrays.values, arrays.stride);
  for (int64_t d = 0; d < head.size; ++d) {  // the last tile of scores reads past the last key
    std::fill_n(arrays.keys + d * arrays.stride + arrays.key_count, kMostTileRows, 0.0f);
  }
  for_each_strip(span.tokens, [&](int64_t first, auto kVectors) {
    const int64_t queries = std::min<int64_t>(kVectors * kLanes, span.tokens - first);
    gather(head, head.query, first, queries, arrays.strip, kVectors * kLanes);
    attend_strip<kVectors>(head, arrays, first, queries);
    scatter(head, first, queries, arrays.strip, kVectors * kLanes);
  });
}

}  // namespace tsx::cpu::TSX_ISA
