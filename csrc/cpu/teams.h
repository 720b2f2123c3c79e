// How the threads of a fused block share its products and norms.
#pragma once

#include <initializer_list>

#include "block_steps.h"
#include "scratch.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

// Between the steps of a block the threads are still awake, so less work justifies each.
inline int awake_threads_for(int64_t work, int threads) { return threads_for(4 * work, threads); }

// Memory for some batches.
struct OwnedBatches : Batches {
  Scratch memory;

  // The stride leaves a vector to spare, for pieces that begin anywhere. It is an odd number of
  // cache lines, which spreads a strip over all cache sets.
  OwnedBatches(int64_t batches, int64_t features, int64_t batch_tokens, bool is_feature_major)
      : Batches{nullptr, features, batch_tokens,
                round_up((is_feature_major ? batch_tokens : features) + 16, 16) | 16,
                is_feature_major},
        memory(batches * batch_size() * sizeof(float)) {
    data = memory.data<float>();
  }
};

// A layer with the kernel that serves it, and what becomes of its results.
struct Step {
  const Layer& layer;
  Product product;
  bool quantizes_first;  // the rule quantizes its input, and the product takes floats
  Epilogue epilogue;
  int64_t first_feature;  // of y

  Step(const Layer& own, int64_t tokens, int64_t first_feature_of_y = 0,
       Epilogue::Store store = Epilogue::kAssign, Activation activation = Activation::kNone)
      : layer(own),
        epilogue{own.bias, own.scales, activation, store},
        first_feature(first_feature_of_y) {
    const GridParams& grid = layer.input_grid;
    if (const Slices* slices = std::get_if<Slices>(&layer.layout)) {
      product = grid.bits && prefers_integers(*slices, grid, tokens)
                    ? integer_product(*slices, grid, layer.data, tokens)
                    : slices_product(*slices, layer.data, tokens);
    } else if (const Panels* panels = std::get_if<Panels>(&layer.layout)) {
      product = grid.bits && prefers_integers(*panels, grid, tokens)
                    ? integer_product(*panels, grid, layer.data, tokens)
                    : panels_product(*panels, layer.data, tokens);
    } else {
      product = plain_product(std::get<Encoding>(layer.layout), layer.data, tokens);
    }
    quantizes_first = grid.bits && !product.input_grid.bits;
  }
};

// Steps that read the same input. Threads split y's features at the blocks of the first step, so
// two steps that write to one feature do so in order, in one thread.
struct Steps {
  std::initializer_list<Step> all;

  int64_t features() const { return all.end()[-1].first_feature + all.end()[-1].layer.rows; }
  int64_t block_rows() const { return all.begin()->product.row_step; }

  // Computes features [begin, end) of y.
  void run(int64_t begin, int64_t end, const Activations x, const Activations y,
           int64_t tokens) const {
    int64_t nbytes = 0, most = tokens;
    for (const Step& step : all) {
      nbytes = std::max(nbytes, step.product.scratch_bytes);
      most = std::min(most, step.product.max_tokens);
    }
    const Scratch scratch(nbytes);
    for (int64_t token = 0, count; token < tokens; token += count) {
      count = tokens - token <= most ? tokens - token : most / kLanes * kLanes;  // whole vectors
      const Product* loaded = nullptr;
      for (const Step& step : all) {
        const int64_t first = std::max<int64_t>(begin - step.first_feature, 0);
        const int64_t last = std::min(end - step.first_feature, step.layer.rows);
        if (first >= last) continue;

        Operands operands{x.from(token, 0), y.from(token, step.first_feature + first),
                          step.epilogue, count, scratch.data()};
        std::optional<OwnedBatches> quantized;
        if (step.quantizes_first) {
          const int64_t cols = step.product.encoding->cols;
          operands.x = quantized.emplace(1, cols, count, x.is_feature_major)[0];
          quantize_tokens(step.layer.input_grid, x.from(token, 0), operands.x, count, cols);
        } else {
          operands.reuses_input = loaded && step.product.shares_input_with(*loaded);
        }
        step.product.run(operands, step.layer.first_row + first, step.layer.first_row + last);
        loaded = step.quantizes_first ? nullptr : &step.product;
      }
    }
  }
};

// Some threads, with the consecutive batches of a chunk that they work on together. The batches
// that its methods take begin at the team's first.
struct Team {
  int64_t first_batch, batches, tokens, batch_tokens;
  int threads;

  int64_t first_token() const { return first_batch * batch_tokens; }
  int64_t tokens_in(int64_t batch) const {
    return std::min(batch_tokens, tokens - batch * batch_tokens);
  }

  Batches own(Batches all) const {
    all.data += first_batch * all.batch_size();
    return all;
  }

  void multiply(const Steps steps, const Batches x, const Batches y) const {
    const int64_t rows = steps.block_rows(), blocks = ceil_div(steps.features(), rows);
    int64_t work = 0;
    for (const Step& step : steps.all) work += batches * step.product.work;
    const auto take_share = [&](int64_t begin, int64_t end) {
      for (int64_t batch = begin / blocks; batch * blocks < end; ++batch) {
        steps.run((begin - batch * blocks) * rows, (end - batch * blocks) * rows, x[batch],
                  y[batch], tokens_in(batch));
      }
    };
    parallel_for(batches * blocks, awake_threads_for(work, threads), take_share);
  }

  void normalize(const Norm& norm, const Batches x, const Batches y, bool adds = false) const {
    const auto take_share = [&](int64_t begin, int64_t end) {
      for (int64_t batch = begin; batch < end; ++batch) {
        TSX_BASE::normalize(norm, x[batch], adds ? x[batch] : y[batch], tokens_in(batch),
                            x.features);
        if (adds)
          apply_epilogue({{}, {}, {}, Epilogue::kAdd}, x[batch], nullptr, y[batch],
                         tokens_in(batch), 0, x.features);
      }
    };
    parallel_for(batches, threads_for(tokens * x.features, threads), take_share);
  }
};

}  // namespace tsx::cpu::TSX_ISA
