// Runs transformer blocks from their descriptions (blocks.h), in one call.
//
// The tokens that are not padding are laid end to end, and taken a chunk of whole sequences at a
// time. A chunk is transposed once, goes through every block feature-major, and is transposed back.
// Only attention mixes tokens, so a block has three phases, with the threads joined between them:
//
//     for each batch of tokens         norm, query, key, value
//     for each sequence and head       attention
//     for each batch of tokens         output, norm, up, down, norm
//
// Where there are enough batches, a thread takes whole ones through a phase, and its activations
// stay in its own cache. Otherwise the threads share the rows of each product.
#include <initializer_list>

#include "block_steps.h"
#include "scratch.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// A batch's columns of bytes fill half of L1. Below the smaller size, decoding a weight once for
// each thread costs more than sharing its rows.
constexpr int64_t kBatchTokens = 128, kSmallestBatch = 32;
constexpr int64_t kTokenStep = std::max(2 * kLanes, 16);
constexpr int64_t kChunkBatches = 4;  // for each thread
// Between the steps of a block the threads are still awake, so less work justifies each.
constexpr int64_t kEagerness = 4;

// ---- Products -----------------------------------------------------------------------------------

// A layer with the kernel that serves it, and where its results go.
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
      product = grid.bits && has_integer_product(*slices, grid)
                    ? integer_product(*slices, grid, layer.data, tokens)
                    : slices_product(*slices, layer.data, tokens);
    } else if (const Panels* panels = std::get_if<Panels>(&layer.layout)) {
      product = grid.bits && has_integer_product(*panels, grid)
                    ? integer_product(*panels, grid, layer.data, tokens)
                    : panels_product(*panels, layer.data, tokens);
    } else {
      product = plain_product(std::get<Encoding>(layer.layout), layer.data, tokens);
    }
    quantizes_first = grid.bits && !product.input_grid.bits;
  }

  // Threads split the rows at the product's blocks.
  int64_t row_blocks() const { return ceil_div(layer.rows, product.row_step); }
};

// Computes blocks [begin, end) of the steps' rows, counted through all the steps, from one input.
void multiply_rows(std::initializer_list<Step> steps, int64_t begin, int64_t end,
                   const Activations x, const Activations y, int64_t tokens) {
  int64_t nbytes = 0, most = tokens;
  for (const Step& step : steps) {
    nbytes = std::max(nbytes, step.product.scratch_bytes);
    most = std::min(most, step.product.max_tokens);
  }
  const Scratch scratch(nbytes);
  for (int64_t token = 0, count; token < tokens; token += count) {
    // Feature-major views must begin on a vector.
    count = tokens - token <= most ? tokens - token : std::max<int64_t>(most / kLanes, 1) * kLanes;
    const Step* loaded = nullptr;
    int64_t before = 0;
    for (const Step& step : steps) {
      const Product& product = step.product;
      const int64_t first = std::max<int64_t>(begin - before, 0) * product.row_step;
      const int64_t last = std::min((end - before) * product.row_step, step.layer.rows);
      before += step.row_blocks();
      if (first >= last) continue;

      const int64_t cols = product.encoding->cols, stride = round_up(count, kLanes);
      Operands operands{x.from(token, 0), y.from(token, step.first_feature + first), step.epilogue,
                        count, scratch.data()};
      std::optional<Scratch> quantized;
      if (step.quantizes_first) {
        operands.x = {quantized.emplace(cols * stride * sizeof(float)).data(), stride, true};
        quantize_tokens(step.layer.input_grid, x.from(token, 0), operands.x, count, cols);
      } else {
        operands.reuses_input = loaded && product.shares_input_with(loaded->product);
      }
      product.run(operands, step.layer.first_row + first, step.layer.first_row + last);
      loaded = step.quantizes_first ? nullptr : &step;
    }
  }
}

// ---- Teams of threads ---------------------------------------------------------------------------

// Some threads, with the consecutive batches of a chunk that they work on together. The batches
// that its methods take begin at the team's first.
struct Team {
  int64_t first_batch, batches, tokens, batch_tokens;
  int threads;

  int64_t tokens_in(int64_t batch) const {
    return std::min(batch_tokens, tokens - batch * batch_tokens);
  }

  Batches own(Batches all) const {
    all.data = static_cast<float*>(all[first_batch].data);
    return all;
  }

  void multiply(std::initializer_list<Step> steps, const Batches x, const Batches y) const {
    int64_t blocks = 0, work = 0;
    for (const Step& step : steps) blocks += step.row_blocks(), work += step.product.work;
    parallel_for(batches * blocks, threads_for(kEagerness * batches * work, threads),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t batch = begin / blocks; batch * blocks < end; ++batch) {
                     multiply_rows(steps, begin - batch * blocks, end - batch * blocks, x[batch],
                                   y[batch], tokens_in(batch));
                   }
                 });
  }

  void normalize(const Norm& norm, const Batches x, const Batches y) const {
    parallel_for(batches, threads_for(tokens * x.features, threads),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t batch = begin; batch < end; ++batch) {
                     TSX_BASE::normalize(norm, x[batch], y[batch], tokens_in(batch), x.features);
                   }
                 });
  }
};

// Memory for some batches.
struct OwnedBatches : Batches {
  Scratch memory;

  // The stride leaves a vector to spare, for pieces that begin anywhere. It is an odd number of
  // cache lines, which spreads a strip of tokens over all cache sets.
  OwnedBatches(int64_t batches, int64_t features, int64_t batch_tokens)
      : Batches{nullptr, features, batch_tokens, (batch_tokens + 16) | 16},
        memory(batches * features * stride * sizeof(float)) {
    data = memory.data<float>();
  }
};

// ---- A chunk of sequences -----------------------------------------------------------------------

struct Call {
  const std::vector<Block>& blocks;
  Sequences sequences;
  const TokenSpan* spans;
  const float* score_bias;
  Activations x, y;  // token-major, so their stride is the number of features
  int64_t tokens;    // of all the spans
  int threads;

  TokenSpan span(int64_t sequence) const {
    return spans ? spans[sequence] : TokenSpan{sequences.length, 0, sequences.length};
  }
};

// Returns the size of equal batches that hold `tokens`, and that give each thread as many.
int64_t choose_batch_tokens(int64_t tokens, int threads) {
  int64_t batches = round_up(ceil_div(tokens, kBatchTokens), threads);
  batches = std::clamp<int64_t>(tokens / kSmallestBatch, 1, batches);
  return round_up(ceil_div(tokens, batches), kTokenStep);
}

class Chunk {
 public:
  // `starts` has the first token of each sequence from `first_sequence` on, and then their total.
  Chunk(const Call& call, int64_t first_sequence, const std::vector<int64_t>& starts)
      : call_(call), first_sequence_(first_sequence), starts_(starts) {}

  void run() const {
    for_each_team([&](const Team& team) { transpose(team, true); });
    for (const Block& block : call_.blocks) {
      const Attention& attention = block.attention;
      const int64_t features = attention.query.rows + attention.key.rows + attention.value.rows;
      const OwnedBatches projections(batches_, features, batch_tokens_);
      for_each_team([&](const Team& team) { project(block, team, team.own(projections)); });
      attend_all(attention, projections);
      for_each_team([&](const Team& team) { finish(block, team, team.own(projections)); });
    }
    for_each_team([&](const Team& team) { transpose(team, false); });
  }

 private:
  template <class Body>
  void for_each_team(const Body& body) const {
    if (batches_ < call_.threads) return body({0, batches_, tokens_, batch_tokens_, call_.threads});
    parallel_for(batches_, call_.threads, [&](int64_t begin, int64_t end) {
      for (int64_t batch = begin; batch < end; ++batch) {
        body(
            {batch, 1, std::min(batch_tokens_, tokens_ - batch * batch_tokens_), batch_tokens_, 1});
      }
    });
  }

  // Copies the team's tokens from x to the stream, or else from the stream to y. Inward, a piece
  // overwrites the rest of its last vector with zeros, so the pieces go in order.
  void transpose(const Team& team, bool is_inward) const {
    const int64_t begin = team.first_batch * batch_tokens_, end = begin + team.tokens;
    for (size_t i = 0; i + 1 < starts_.size(); ++i) {
      const int64_t first = std::max(begin, starts_[i]), last = std::min(end, starts_[i + 1]);
      const int64_t token = (first_sequence_ + i) * call_.sequences.length + first - starts_[i];
      stream_.for_each_piece(
          first, last - first, [&](Activations piece, int64_t done, int64_t count) {
            is_inward
                ? to_feature_major(call_.x.from(token + done, 0), piece, count, features_)
                : to_token_major(piece, call_.y.from(token + done, 0), count, features_, nullptr);
          });
    }
  }

  void project(const Block& block, const Team& team, const Batches projections) const {
    const auto& [norm, query, key, value, output, head_size, scale] = block.attention;
    const OwnedBatches normed(block.norms_first ? team.batches : 0, features_, batch_tokens_);
    if (block.norms_first) team.normalize(norm, team.own(stream_), normed);
    team.multiply({Step(query, product_tokens_), Step(key, product_tokens_, query.rows),
                   Step(value, product_tokens_, query.rows + key.rows)},
                  block.norms_first ? Batches(normed) : team.own(stream_), projections);
  }

  // The threads take equal shares of the work, in the order of the tokens.
  void attend_all(const Attention& attention, const Batches projections) const {
    const int64_t size = attention.head_size, heads = attention.query.rows / size;
    const int64_t count = starts_.size() - 1, length = call_.sequences.length;
    const auto work_of = [&](int64_t i) {
      const TokenSpan span = call_.span(first_sequence_ + i);
      return round_up(span.tokens, kLanes) * (span.end_key - span.first_key + kLanes);
    };
    int64_t work = 0;
    for (int64_t i = 0; i < count; ++i) work += heads * work_of(i);
    parallel_for(work, threads_for(kEagerness * work * size / kLanes, call_.threads),
                 [&](int64_t begin, int64_t end) {
                   const Scratch scratch(attention_scratch_bytes(size, length));
                   for (int64_t task = 0, done = 0; task < count * heads && done < end; ++task) {
                     const int64_t i = task / heads, feature = task % heads * size,
                                   own = work_of(i);
                     const int64_t middle = std::exchange(done, done + own) + own / 2;
                     if (middle < begin || middle >= end) continue;
                     const float* const bias =
                         call_.score_bias
                             ? call_.score_bias + (first_sequence_ * heads + task) * length * length
                             : nullptr;
                     attend({projections,
                             feature,
                             heads * size + feature,
                             2 * heads * size + feature,
                             size,
                             attention.scale,
                             starts_[i],
                             call_.span(first_sequence_ + i),
                             call_.sequences.is_causal,
                             {const_cast<float*>(bias), length}},
                            scratch.data());
                   }
                 });
  }

  void finish(const Block& block, const Team& team, const Batches attended) const {
    const auto& [norm, up, multiplier, down, activation] = block.feed_forward;
    const Batches stream = team.own(stream_);
    const OwnedBatches normed(block.norms_first ? team.batches : 0, features_, batch_tokens_);
    const OwnedBatches inner(team.batches, up.rows, batch_tokens_);
    const Batches input = block.norms_first ? Batches(normed) : stream;

    team.multiply({Step(block.attention.output, product_tokens_, 0, Epilogue::kAdd)}, attended,
                  stream);
    team.normalize(block.norms_first ? norm : block.attention.norm, stream, input);
    team.multiply({Step(up, product_tokens_, 0, Epilogue::kAssign, activation)}, input, inner);
    if (multiplier)
      team.multiply({Step(*multiplier, product_tokens_, 0, Epilogue::kMultiply)}, input, inner);
    team.multiply({Step(down, product_tokens_, 0, Epilogue::kAdd)}, inner, stream);
    if (!block.norms_first) team.normalize(norm, stream, stream);
  }

  const Call& call_;
  const int64_t first_sequence_;
  const std::vector<int64_t>& starts_;
  const int64_t features_ = call_.x.stride, tokens_ = starts_.back();
  const int64_t batch_tokens_ = choose_batch_tokens(tokens_, call_.threads);
  const int64_t batches_ = ceil_div(tokens_, batch_tokens_);
  // This picks the kernels, which must not depend on the number of threads.
  const int64_t product_tokens_ = call_.tokens < kTokenStep ? call_.tokens : batch_tokens_;
  const OwnedBatches stream_{batches_, features_, batch_tokens_};
};

}  // namespace

void run_blocks(const std::vector<Block>& blocks, const Sequences& sequences, const int64_t* spans,
                const float* score_bias, const void* x, Dtype dtype, void* y, int threads) {
  const int64_t features = blocks.front().feed_forward.down.rows, length = sequences.length;
  Call call{blocks,
            sequences,
            reinterpret_cast<const TokenSpan*>(spans),
            score_bias,
            {const_cast<void*>(x), features, false, dtype},
            {y, features, false, dtype},
            0,
            threads};
  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    const int64_t tokens = call.span(sequence).tokens;
    std::memset(call.y.from(sequence * length + tokens, 0).data, 0,
                (length - tokens) * features * itemsize(dtype));
    call.tokens += tokens;
  }
  const int64_t chunks = ceil_div(call.tokens, kChunkBatches * kBatchTokens * threads);
  for (int64_t sequence = 0; sequence < sequences.count;) {
    const int64_t first = sequence;
    std::vector<int64_t> starts{0};
    while (sequence < sequences.count && starts.back() * chunks < call.tokens) {
      starts.push_back(starts.back() + call.span(sequence++).tokens);
    }
    Chunk(call, first, starts).run();
  }
}

}  // namespace tsx::cpu::TSX_ISA
