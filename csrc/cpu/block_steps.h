// The steps of a fused block other than its products. All work on feature-major float32, start no
// thread and allocate nothing.
#pragma once

#include <algorithm>

#include "products.h"

namespace tsx::cpu {

// Feature-major activations of many tokens, as consecutive batches. A batch is contiguous, so the
// thread that works on it shares no cache line, and streams through few pages. The stride has a
// vector to spare.
struct Batches {
  float* data;
  int64_t features, batch_tokens, stride;

  Activations operator[](int64_t batch) const {
    return {data + batch * features * stride, stride, true};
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

// One head's attention over one sequence. Its result takes the place of its queries.
struct Head {
  Batches projections;
  int64_t query, key, value;  // the first feature of each
  int64_t size;
  float scale;
  int64_t first_token;  // of the sequence, in `projections`
  TokenSpan span;
  bool is_causal;
  Activations score_bias;  // token-major [queries, keys], or with null data
};

namespace TSX_BASE {

int64_t attention_scratch_bytes(int64_t head_size, int64_t keys);
void attend(const Head& head, void* scratch);

// y = norm(x), and y = x quantized token by token. For both, y may be x.
void normalize(const Norm& norm, Activations x, Activations y, int64_t tokens, int64_t features);
void quantize_tokens(const GridParams& grid, Activations x, Activations y, int64_t tokens,
                     int64_t features);

}  // namespace TSX_BASE
}  // namespace tsx::cpu
