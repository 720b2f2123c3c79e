// The product of a stack of experts, whose weights are consecutive rows of one packed matrix. An
// expert with no tokens is never read.
#include "teams.h"

namespace tsx::cpu::TSX_ISA {

void multiply_experts(const Layer& stack, int64_t experts, const int64_t* counts, const float* x,
                      int64_t cols, float* y, int threads) {
  struct Used {
    Layer layer;
    int64_t first_token, tokens;
  };
  constexpr int64_t kBlockRows = 64;  // that threads share out
  const int64_t rows = stack.rows / experts, blocks = ceil_div(rows, kBlockRows);
  std::vector<Used> used;
  int64_t tokens = 0;
  for (int64_t expert = 0; expert < experts; tokens += counts[expert++]) {
    if (!counts[expert]) continue;
    used.push_back({stack, tokens, counts[expert]});
    used.back().layer.first_row = expert * rows, used.back().layer.rows = rows;
  }
  const auto take_share = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin / blocks; index * blocks < end; ++index) {
      const auto& [layer, first, count] = used[index];
      Steps{{Step(layer, count)}}.run(
          (begin - index * blocks) * kBlockRows, (end - index * blocks) * kBlockRows,
          {const_cast<float*>(x) + first * cols, cols}, {y + first * rows, rows}, count);
    }
  };
  parallel_for(used.size() * blocks, threads_for(tokens * rows * cols / 8, threads), take_share);
}

}  // namespace tsx::cpu::TSX_ISA
