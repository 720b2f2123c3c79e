// A decoder's attention, over keys and values that are read where Transformers' cache holds them.
//
// Many queries go in strips (attention_strip.h). A few are bound by reading the cache, so there the
// lanes are the features of a head, and the heads that share keys take each stretch of them in
// turn.
#include "attention_strip.h"
#include "block_steps.h"

namespace tsx::cpu::TSX_ISA {
namespace {

constexpr int64_t kFewQueries = kLanes / 2;
constexpr int64_t kStretch = 32;  // keys or values

// Some query heads of a sequence that share their keys and values.
struct SharingHeads {
  const DecoderSequence& sequence;
  Activations queries, keys, values;
  int64_t count;
  const int64_t size = sequence.attention.head_size;
};

// The keys that a query sees, and whether it gives them all the same weight.
struct KeySpan {
  int64_t first, end;
  bool is_uniform = false;

  KeySpan(const DecoderSequence& sequence, int64_t query) {
    const DecoderInputs& inputs = sequence.inputs;
    first = 0, end = inputs.held + query + 1;
    if (!inputs.key_spans) return;
    const int32_t* const own = inputs.key_spans + 2 * (sequence.index * sequence.length + query);
    first = own[0], end = own[1];
    is_uniform = first == end && inputs.blind_queries_average;
    if (is_uniform) first = 0, end = inputs.held + sequence.length;
  }
};

// ---- A few queries ------------------------------------------------------------------------------

// Returns a vector's scores for kLanes keys, of which only the first `count` are read.
template <class T>
TSX_INLINE Floats score_keys(const float* query, const T* keys, int64_t count, int64_t size) {
  Floats sums[kLanes] = {};
  const auto add_products = [&](const auto& key_of) TSX_LAMBDA {
    for (int64_t d = 0; d < size; d += kLanes) {
      const Floats own = load_floats(query + d);
      unroll<kLanes>([&](auto i)
                         TSX_LAMBDA { sums[i] += own * load_floats(keys + key_of(i) * size + d); });
    }
  };
  if (count >= kLanes) {
    add_products([](int64_t i) TSX_LAMBDA { return i; });
  } else {
    add_products([&](int64_t i) TSX_LAMBDA { return std::min(i, count - 1); });
  }
  return sum_each(sums);
}

// Turns one head's raw scores into the shares of softmax.
void softmax(const Attention& attention, bool is_uniform, float* scores, int64_t count) {
  const float factor = is_uniform ? 0 : attention.scale * kLog2OfE,
              cap = attention.soft_cap * kLog2OfE;
  Floats highest = splat(-kInfinity), total{};
  for (int64_t at = 0; at < count; at += kLanes) {
    Floats score = load_floats(scores + at) * factor;
    if (cap) score = apply_soft_cap(score, cap);
    score = lane_numbers() < int32_t(count - at) ? score : splat(-kInfinity);
    highest = max(highest, score);
    store(scores + at, score);
  }
  highest = splat(reduce_max(highest));
  for (int64_t at = 0; at < count; at += kLanes) {
    const Floats share = exp2(load_floats(scores + at) - highest);
    total += share;
    store(scores + at, share);
  }
  const float inverse = 1 / reduce_add(total);
  for (int64_t at = 0; at < count; at += kLanes)
    store(scores + at, load_floats(scores + at) * inverse);
}

// result[size] += shares[count] * values[count, size]
template <class T>
TSX_INLINE void add_values(const float* shares, const T* values, int64_t count, int64_t size,
                           float* result) {
  constexpr int kMostVectors = 8;
  for (int64_t d = 0; d < size; d += kMostVectors * kLanes) {
    with_constant<kMostVectors>(
        std::min<int64_t>(kMostVectors, (size - d) / kLanes), [&](auto kVectors) TSX_LAMBDA {
          Floats sums[kVectors];
          unroll<kVectors>([&](auto v)
                               TSX_LAMBDA { sums[v] = load_floats(result + d + v * kLanes); });
          for (int64_t key = 0; key < count; ++key) {
            const T* const own = values + key * size + d;
            unroll<kVectors>(
                [&](auto v) TSX_LAMBDA { sums[v] += shares[key] * load_floats(own + v * kLanes); });
          }
          unroll<kVectors>([&](auto v) TSX_LAMBDA { store(result + d + v * kLanes, sums[v]); });
        });
  }
}

// The head size is whole vectors. `scores` has room for every key of each head.
template <class T>
void attend_one_query(const SharingHeads& heads, int64_t query, float* scores) {
  const KeySpan span(heads.sequence, query);
  const int64_t size = heads.size, count = span.end - span.first, stride = round_up(count, kLanes);
  float* const queries = static_cast<float*>(heads.queries.from(query, 0).data);
  const T* const keys = static_cast<const T*>(heads.keys.from(span.first, 0).data);
  const T* const values = static_cast<const T*>(heads.values.from(span.first, 0).data);
  for (int64_t key = 0; key < count; key += kLanes) {
    prefetch_ahead<kL2>(keys + key * size, kLanes * size);
    for (int64_t head = 0; head < heads.count; ++head) {
      store(scores + head * stride + key,
            score_keys(queries + head * size, keys + key * size, count - key, size));
    }
  }
  for (int64_t head = 0; head < heads.count && count; ++head) {
    softmax(heads.sequence.attention, span.is_uniform, scores + head * stride, count);
  }
  std::fill_n(queries, heads.count * size, 0.0f);
  for (int64_t key = 0; key < count; key += kStretch) {
    prefetch_ahead<kL2>(values + (key + kStretch / 2) * size, kStretch * size);
    for (int64_t head = 0; head < heads.count; ++head) {
      add_values(scores + head * stride + key, values + key * size, std::min(kStretch, count - key),
                 size, queries + head * size);
    }
  }
}

// ---- Many queries -------------------------------------------------------------------------------

struct Arrays {
  Arena arena;
  const DecoderSequence& sequence;
  const Attention& attention = sequence.attention;
  int64_t key_count = sequence.inputs.held + sequence.length;
  bool has_few_queries = sequence.length <= kFewQueries && attention.head_size % kLanes == 0;
  bool widens = !has_few_queries && sequence.dtype != Dtype::kFloat32;
  float* scores =
      arena.take<float>(attention.query.rows / attention.key.rows * round_up(key_count, kLanes));
  float* keys = arena.take<float>(widens * key_count * attention.head_size);
  float* values = arena.take<float>(widens * key_count * attention.head_size);
  Strip strip{attention, arena, has_few_queries ? 0 : key_count};
};

void attend_in_strips(SharingHeads heads, Arrays& arrays) {
  const DecoderSequence& sequence = heads.sequence;
  if (arrays.widens) {
    copy_activations(std::exchange(heads.keys, {arrays.keys, heads.size}),
                     {arrays.keys, heads.size}, arrays.key_count, heads.size);
    copy_activations(std::exchange(heads.values, {arrays.values, heads.size}),
                     {arrays.values, heads.size}, arrays.key_count, heads.size);
  }
  Strip& strip = arrays.strip;
  for_each_strip(sequence.length, [&](int64_t first, auto kVectors) {
    constexpr int kWidth = kVectors * kLanes;
    const int64_t queries = std::min<int64_t>(kWidth, sequence.length - first);
    // Keys that no query of the strip sees are never touched.
    int64_t lowest = arrays.key_count, highest = 0;
    for (int64_t i = 0; i < queries; ++i) {
      const KeySpan span(sequence, first + i);
      if (span.first < span.end)
        lowest = std::min(lowest, span.first), highest = std::max(highest, span.end);
    }
    lowest = std::min(lowest, highest);
    for (int64_t i = 0; i < kWidth; ++i) {
      const KeySpan span(sequence, first + std::min(i, queries - 1));
      strip.first_keys[i] = span.first < span.end ? span.first - lowest : 0;
      strip.end_keys[i] = span.first < span.end ? span.end - lowest : 0;
      if (span.is_uniform) {
        std::fill_n(
            static_cast<float*>(heads.queries.from(first + std::min(i, queries - 1), 0).data),
            heads.count * heads.size, 0.0f);
      }
    }
    strip.keys = heads.keys.from(lowest, 0), strip.values = heads.values.from(lowest, 0);
    strip.key_count = highest - lowest;
    for (int64_t head = 0; head < heads.count; ++head) {
      const Activations own = heads.queries.from(first, head * heads.size),
                        turned{strip.queries, kWidth, true};
      copy_activations(own, turned, queries, heads.size);
      strip.attend<kVectors>(queries);
      copy_activations(turned, own, queries, heads.size);
    }
  });
}

// ---- Rotating -----------------------------------------------------------------------------------

// x = x * cos + (-the second half of x, its first half) * sin, over the first `size` features.
template <class T>
TSX_INLINE void rotate(float* x, const T* cos, const T* sin, int64_t size) {
  const int64_t half = size / 2;
  for_each_vector(half, [&](int64_t at, int64_t count) TSX_LAMBDA {
    const auto read = [&](const auto* from) TSX_LAMBDA { return load_floats(from + at, count); };
    const Floats first = read(x), second = read(x + half);
    store_floats(x + at, first * read(cos) - second * read(sin), count);
    store_floats(x + half + at, second * read(cos + half) + first * read(sin + half), count);
  });
}

}  // namespace

int64_t decoder_scratch_bytes(const DecoderSequence& sequence) {
  return Arrays{{0}, sequence}.arena.next;
}

void attend_in_decoder(const DecoderSequence& sequence, const Activations queries,
                       int64_t first_head, int64_t count, void* scratch) {
  const Attention& attention = sequence.attention;
  const int64_t sharing = attention.query.rows / attention.key.rows, end = first_head + count;
  Arrays arrays{{reinterpret_cast<uintptr_t>(scratch)}, sequence};
  for (int64_t head = first_head, next; head < end; head = next) {
    next = std::min(end, (head / sharing + 1) * sharing);
    const SharingHeads heads{sequence, queries.from(0, head * attention.head_size),
                             sequence.in_cache(sequence.inputs.keys, head / sharing),
                             sequence.in_cache(sequence.inputs.values, head / sharing),
                             next - head};
    if (!arrays.has_few_queries) attend_in_strips(heads, arrays);
    for (int64_t query = 0; arrays.has_few_queries && query < sequence.length; ++query) {
      with_dtype(sequence.dtype,
                 [&](auto type) { attend_one_query<decltype(type)>(heads, query, arrays.scores); });
    }
  }
}

void rotate_and_cache(const DecoderSequence& sequence, const Activations projections,
                      int64_t position, int64_t tokens) {
  const Attention& a = sequence.attention;
  const DecoderInputs& inputs = sequence.inputs;
  const int64_t size = a.head_size, queries = a.query.rows, keys = a.key.rows;
  for (int64_t token = 0; token < tokens; ++token) {
    float* const own = static_cast<float*>(projections.from(token, 0).data);
    if (a.query_norm) normalize(*a.query_norm, {own, size}, {own, size}, queries / size, size);
    if (a.key_norm)
      normalize(*a.key_norm, {own + queries, size}, {own + queries, size}, keys / size, size);
    const int64_t row =
        (sequence.index * inputs.rotary_stride + position + token) * inputs.rotary_size;
    with_dtype(sequence.dtype, [&](auto type) {
      using T = const decltype(type);
      for (int64_t at = 0; at < queries + keys && inputs.rotary_size; at += size) {
        rotate(own + at, static_cast<T*>(inputs.cos) + row, static_cast<T*>(inputs.sin) + row,
               inputs.rotary_size);
      }
    });
  }
  for (int64_t head = 0; head < keys / size; ++head) {
    const int64_t at = queries + head * size, place = inputs.held + position;
    copy_activations(projections.from(0, at), sequence.in_cache(inputs.keys, head).from(place, 0),
                     tokens, size);
    copy_activations(projections.from(0, at + keys),
                     sequence.in_cache(inputs.values, head).from(place, 0), tokens, size);
  }
}

}  // namespace tsx::cpu::TSX_ISA
