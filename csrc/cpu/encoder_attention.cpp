// An encoder's attention: one head of one sequence, whose tokens may lie in several batches.
#include "attention_strip.h"
#include "block_steps.h"

namespace tsx::cpu::TSX_ISA {
namespace {

struct Arrays {
  Arena arena;
  const Attention& attention;
  int64_t key_count;
  // An odd number of cache lines, so that the features of a key fall in different cache sets.
  int64_t stride = round_up(key_count + kLanes, 16) | 16;
  float* keys = arena.take<float>(attention.head_size * stride);
  float* values = arena.take<float>(attention.head_size * stride);
  Strip strip{attention, arena, key_count};
};

// Copies the head's queries (part 0), keys or values, for some tokens of its sequence. It writes
// whole vectors, as far as `stride` has room for them.
TSX_NOINLINE void gather(const EncoderHead& head, int part, int64_t first, int64_t tokens,
                         float* target, int64_t stride) {
  const int64_t size = head.attention.head_size;
  const int64_t feature = part * head.attention.query.rows + head.index * size;
  const auto copy = [&](Activations piece, int64_t done, int64_t count) {
    const float* source = static_cast<const float*>(piece.from(0, feature).data);
    const int64_t whole = done + round_up(count, kLanes) <= stride ? count : count - kLanes + 1;
    for (int64_t d = 0; d < size; ++d, source += piece.stride) {
      float* const own = target + d * stride + done;
      int64_t at = 0;
      for (; at < whole; at += kLanes) store(own + at, load_floats(source + at));
      copy_few(source + at, count - at, own + at);
    }
  };
  head.projections.for_each_piece(head.first_token + first, tokens, copy);
}

// Writes a strip over its queries. The tokens beside it may be another thread's.
TSX_NOINLINE void scatter(const EncoderHead& head, int64_t first, int64_t tokens,
                          const float* strip, int64_t stride) {
  const int64_t size = head.attention.head_size;
  const auto copy = [&](Activations piece, int64_t done, int64_t count) {
    float* target = static_cast<float*>(piece.from(0, head.index * size).data);
    for (int64_t d = 0; d < size; ++d, target += piece.stride) {
      const float* const own = strip + d * stride + done;
      if (count < kLanes) copy_few(own, count, target);
      for (int64_t at = 0; at < count && count >= kLanes; at += kLanes) {
        const int64_t inside = std::min(at, count - kLanes);
        store(target + inside, load_floats(own + inside));
      }
    }
  };
  head.projections.for_each_piece(head.first_token + first, tokens, copy);
}

}  // namespace

int64_t encoder_scratch_bytes(const Attention& attention, int64_t keys) {
  return Arrays{{0}, attention, keys}.arena.next;
}

void attend_in_encoder(const EncoderHead& head, void* scratch) {
  const TokenSpan span = head.span;
  const int64_t keys = span.end_key - span.first_key;
  Arrays arrays{{reinterpret_cast<uintptr_t>(scratch)}, head.attention, keys};
  gather(head, 1, span.first_key, keys, arrays.keys, arrays.stride);
  gather(head, 2, span.first_key, keys, arrays.values, arrays.stride);
  Strip& strip = arrays.strip;
  strip.keys = {arrays.keys, arrays.stride, true},
  strip.values = {arrays.values, arrays.stride, true};
  for_each_strip(span.tokens, [&](int64_t first, auto kVectors) {
    const int64_t queries = std::min<int64_t>(kVectors * kLanes, span.tokens - first);
    for (int i = 0; i < kStripTokens; ++i) {
      strip.first_keys[i] = 0;
      strip.end_keys[i] = head.is_causal ? std::min(keys, first + i + 1) : keys;
    }
    strip.key_count = strip.end_keys[queries - 1];
    if (head.score_bias.data) strip.score_bias = head.score_bias.from(first, span.first_key);
    gather(head, 0, first, queries, strip.queries, kVectors * kLanes);
    strip.attend<kVectors>(queries);
    scatter(head, first, queries, strip.queries, kVectors * kLanes);
  });
}

}  // namespace tsx::cpu::TSX_ISA
