// The steps of a fused block other than its products. All work on float32, start no thread and
// allocate nothing.
#pragma once

#include <algorithm>

#include "products.h"

namespace tsx::cpu {

// The activations of many tokens, as consecutive batches. A batch is contiguous, so the thread that
// works on it shares no cache line, and streams through few pages. The stride has a vector to
// spare. Token-major batches also form one matrix.
struct Batches {
  float* data;
  int64_t features, batch_tokens, stride;
  bool is_feature_major;

  int64_t batch_size() const { return (is_feature_major ? features : batch_tokens) * stride; }
  Activations operator[](int64_t batch) const {
    return {data + batch * batch_size(), stride, is_feature_major};
  }

  // Calls body(view, tokens before it, tokens in it) for each piece of [first, first + tokens).
  template <class Body>
  void for_each_piece(int64_t first, int64_t tokens, const Body& body) const {
    for (int64_t done = 0, count; done < tokens; done += count) {
      const int64_t batch = (first + done) / batch_tokens, place = (first + done) % batch_tokens;
      count = std::min(tokens - done, batch_tokens - place);
      body((*this)[batch].from(place, 0), done, count);
    }
  }
};

// One head of one sequence. `projections` are feature-major: all queries, then keys, then values.
struct EncoderHead {
  const Attention& attention;
  Batches projections;
  int64_t index;
  int64_t first_token;  // of the sequence, in `projections`
  TokenSpan span;
  bool is_causal;
  Activations score_bias;  // token-major [queries, keys], or with null data
};

struct DecoderSequence {
  const Attention& attention;
  const DecoderInputs& inputs;
  Dtype dtype;  // of the cache and the rotary tables
  int64_t index, length;

  // The token-major [positions, head size] of one head, in `inputs.keys` or `inputs.values`.
  Activations in_cache(void* cache, int64_t head) const {
    const int64_t size = attention.head_size, heads = attention.key.rows / size;
    return Activations{cache, size, false, dtype}.from((index * heads + head) * inputs.capacity, 0);
  }
};

namespace TSX_BASE {

// Attention's results take the place of its queries.
int64_t encoder_scratch_bytes(const Attention& attention, int64_t keys);
void attend_in_encoder(const EncoderHead& head, void* scratch);
int64_t decoder_scratch_bytes(const DecoderSequence& sequence);
void attend_in_decoder(const DecoderSequence& sequence, Activations queries, int64_t first_head,
                       int64_t heads, void* scratch);

// Normalizes and rotates the queries and keys in the token-major projections of some tokens, the
// first of which is at `position` in the call. Then copies the keys and values to the cache.
void rotate_and_cache(const DecoderSequence& sequence, Activations projections, int64_t position,
                      int64_t tokens);

// y = norm(x), and y = x quantized token by token. Both views have the same order, and y may be x.
void normalize(const Norm& norm, Activations x, Activations y, int64_t tokens, int64_t features);
void quantize_tokens(const GridParams& grid, Activations x, Activations y, int64_t tokens,
                     int64_t features);

// y = x, where at most one is feature-major. Such a y has the rest of its last vector zeroed.
void copy_activations(Activations x, Activations y, int64_t tokens, int64_t features);

}  // namespace TSX_BASE
}  // namespace tsx::cpu
