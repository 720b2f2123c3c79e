// Runs transformer blocks from their descriptions (blocks.h), in one call.
//
// The tokens that are not padding are laid end to end, and taken through every block a chunk of
// whole sequences at a time. An encoder holds them feature-major from the first block to the last.
// A decoder holds them token-major, as its cache is, and as suits a single token.
//
// Only attention mixes tokens, so a block has three phases, with the threads joined between them:
//
//     for each batch of tokens         norm, query, key, value; in a decoder, rotate and cache them
//     for each sequence and head       attention
//     for each batch of tokens         output, norm, up, down, norm
//
// Where there are enough batches, a thread takes whole ones through a phase, and its activations
// stay in its own cache. Otherwise the threads share the rows of each product.
#include "teams.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// A batch's columns of bytes fill L1. Below the smaller size, decoding a weight once for each
// thread costs more than sharing its rows.
constexpr int64_t kBatchTokens = 128, kSmallestBatch = 32;
constexpr int64_t kTokenStep = std::max(2 * kLanes, 16);
constexpr int64_t kChunkBatches = 4;  // for each thread

struct Call {
  const std::vector<Block>& blocks;
  const std::vector<DecoderInputs>& decoder_inputs;
  Sequences sequences;
  const TokenSpan* spans;
  const float* score_bias;
  Activations x, y;  // token-major, so their stride is the number of features
  int threads;
  int64_t tokens = 0;  // of all the spans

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

// Calls body(sequence, first head, heads) so that each thread has an equal share of the work, in
// the order of the tokens. `work_of` gives that of one head of a sequence, in vectors.
template <class Work, class Body>
void share_heads(int64_t sequences, int64_t heads, int threads, const Work& work_of,
                 const Body& body) {
  int64_t total = 0;
  for (int64_t i = 0; i < sequences; ++i) total += heads * work_of(i);
  parallel_for(total, awake_threads_for(total, threads), [&](int64_t begin, int64_t end) {
    for (int64_t i = 0, done = 0; i < sequences && done < end; done += heads * work_of(i++)) {
      const auto heads_before = [&, work = work_of(i)](int64_t place) {
        return std::clamp<int64_t>((place - done + work / 2) / work, 0, heads);
      };
      const int64_t first = heads_before(begin), count = heads_before(end) - first;
      if (count) body(i, first, count);
    }
  });
}

class Chunk {
 public:
  // `starts` has the first token of each sequence from `first_sequence` on, and then their total.
  Chunk(const Call& call, int64_t first_sequence, const std::vector<int64_t>& starts)
      : call_(call), first_sequence_(first_sequence), starts_(starts) {}

  void run() const {
    for_each_team([&](const Team& team) { copy_stream(team, true); });
    for (size_t index = 0; index < call_.blocks.size(); ++index) {
      const Block& block = call_.blocks[index];
      const Attention& a = block.attention;
      const OwnedBatches projections = allocate(batches_, a.query.rows + a.key.rows + a.value.rows);
      const DecoderInputs* const inputs = is_decoder_ ? &call_.decoder_inputs[index] : nullptr;
      for_each_team([&](const Team& team) {
        project(block, team, team.own(projections));
        if (inputs) add_to_cache(a, *inputs, team, projections);
      });
      inputs ? attend_to_cache(a, *inputs, projections) : attend_to_each_other(a, projections);
      for_each_team([&](const Team& team) { finish(block, team, team.own(projections)); });
    }
    for_each_team([&](const Team& team) { copy_stream(team, false); });
  }

 private:
  OwnedBatches allocate(int64_t batches, int64_t features) const {
    return {batches, features, batch_tokens_, !is_decoder_};
  }

  template <class Body>
  void for_each_team(const Body& body) const {
    if (batches_ < call_.threads) return body({0, batches_, tokens_, batch_tokens_, call_.threads});
    parallel_for(batches_, call_.threads, [&](int64_t begin, int64_t end) {
      for (int64_t batch = begin; batch < end; ++batch) {
        const int64_t tokens = std::min(batch_tokens_, tokens_ - batch * batch_tokens_);
        body({batch, 1, tokens, batch_tokens_, 1});
      }
    });
  }

  // Calls body(view, sequence, first position, tokens) for each piece of the team's tokens that
  // lies in one sequence and one batch, in order.
  template <class Body>
  void for_each_piece(const Team& team, const Batches all, const Body& body) const {
    for (int64_t i = 0; i < sequences_; ++i) {
      const int64_t first = std::max(team.first_token(), starts_[i]);
      const int64_t last = std::min(team.first_token() + team.tokens, starts_[i + 1]);
      all.for_each_piece(first, last - first, [&](Activations piece, int64_t done, int64_t count) {
        body(piece, first_sequence_ + i, first - starts_[i] + done, count);
      });
    }
  }

  // Copies from x to the stream, or else from the stream to y.
  void copy_stream(const Team& team, bool is_inward) const {
    for_each_piece(team, stream_,
                   [&](Activations own, int64_t sequence, int64_t at, int64_t count) {
                     const int64_t token = sequence * call_.sequences.length + at;
                     is_inward ? copy_activations(call_.x.from(token, 0), own, count, features_)
                               : copy_activations(own, call_.y.from(token, 0), count, features_);
                   });
  }

  void project(const Block& block, const Team& team, const Batches projections) const {
    const Attention& a = block.attention;
    const OwnedBatches normed = allocate(block.norms_first ? team.batches : 0, features_);
    const Batches input = block.norms_first ? Batches(normed) : team.own(stream_);
    if (block.norms_first) team.normalize(a.norm, team.own(stream_), input);
    const Step query(a.query, product_tokens_), key(a.key, product_tokens_, a.query.rows);
    const Step value(a.value, product_tokens_, a.query.rows + a.key.rows);
    team.multiply({{query, key, value}}, input, projections);
  }

  void add_to_cache(const Attention& attention, const DecoderInputs& inputs, const Team& team,
                    const Batches projections) const {
    for_each_piece(
        team, projections, [&](Activations own, int64_t sequence, int64_t at, int64_t count) {
          rotate_and_cache({attention, inputs, call_.x.dtype, sequence, call_.sequences.length},
                           own, at, count);
        });
  }

  void attend_to_cache(const Attention& a, const DecoderInputs& inputs,
                       const Batches projections) const {
    const int64_t length = call_.sequences.length, keys = inputs.held + length;
    const int64_t work = 4 * keys * ceil_div(length * a.head_size, kLanes);
    const auto attend = [&](int64_t i, int64_t first_head, int64_t heads) {
      const DecoderSequence sequence{a, inputs, call_.x.dtype, first_sequence_ + i, length};
      const Scratch scratch(decoder_scratch_bytes(sequence));
      attend_in_decoder(sequence, projections[0].from(starts_[i], 0), first_head, heads,
                        scratch.data());
    };
    share_heads(
        sequences_, a.query.rows / a.head_size, call_.threads, [&](int64_t) { return work; },
        attend);
  }

  void attend_to_each_other(const Attention& a, const Batches projections) const {
    const int64_t heads = a.query.rows / a.head_size, length = call_.sequences.length;
    const auto work_of = [&](int64_t i) {
      const TokenSpan span = call_.span(first_sequence_ + i);
      return ceil_div(span.tokens, kLanes) * (span.end_key - span.first_key + kLanes) * a.head_size;
    };
    share_heads(
        sequences_, heads, call_.threads, work_of, [&](int64_t i, int64_t first, int64_t count) {
          const Scratch scratch(encoder_scratch_bytes(a, length));
          const int64_t sequence = first_sequence_ + i;
          for (int64_t head = first; head < first + count; ++head) {
            Activations bias{const_cast<float*>(call_.score_bias), length};
            if (bias.data) bias = bias.from((sequence * heads + head) * length, 0);
            const EncoderHead own{a,          projections,          head,
                                  starts_[i], call_.span(sequence), call_.sequences.is_causal,
                                  bias};
            attend_in_encoder(own, scratch.data());
          }
        });
  }

  void finish(const Block& block, const Team& team, const Batches attended) const {
    const FeedForward& f = block.feed_forward;
    const Batches stream = team.own(stream_);
    const OwnedBatches spare = allocate(block.norms_first ? team.batches : 0, features_);
    const OwnedBatches inner = allocate(team.batches, f.up.rows);
    const Batches input = block.norms_first ? Batches(spare) : stream;
    const auto add_to_stream = [&](const Layer& layer, const std::optional<Norm>& norm, Batches x) {
      const Step step(layer, product_tokens_, 0, norm ? Epilogue::kAssign : Epilogue::kAdd);
      team.multiply({{step}}, x, norm ? Batches(spare) : stream);
      if (norm) team.normalize(*norm, spare, stream, true);
    };

    add_to_stream(block.attention.output, block.attention.output_norm, attended);
    team.normalize(block.norms_first ? f.norm : block.attention.norm, stream, input);
    const Step up(f.up, product_tokens_, 0, Epilogue::kAssign, f.activation);
    if (f.multiplier) {
      team.multiply({{up, Step(*f.multiplier, product_tokens_, 0, Epilogue::kMultiply)}}, input,
                    inner);
    } else {
      team.multiply({{up}}, input, inner);
    }
    add_to_stream(f.down, f.output_norm, inner);
    if (!block.norms_first) team.normalize(f.norm, stream, stream);
  }

  const Call& call_;
  const int64_t first_sequence_;
  const std::vector<int64_t>& starts_;
  const bool is_decoder_ = !call_.decoder_inputs.empty();
  const int64_t features_ = call_.x.stride, sequences_ = starts_.size() - 1,
                tokens_ = starts_.back();
  const int64_t batch_tokens_ = choose_batch_tokens(tokens_, call_.threads);
  const int64_t batches_ = ceil_div(tokens_, batch_tokens_);
  // This picks the kernels, which must not depend on the number of threads.
  const int64_t product_tokens_ = call_.tokens < kTokenStep ? call_.tokens : batch_tokens_;
  const OwnedBatches stream_ = allocate(batches_, features_);
};

}  // namespace

void run_blocks(const std::vector<Block>& blocks, const std::vector<DecoderInputs>& decoder_inputs,
                const Sequences& sequences, const int64_t* spans, const float* score_bias,
                const void* x, Dtype dtype, void* y, int threads) {
  const int64_t features = blocks.front().feed_forward.down.rows, length = sequences.length;
  const Activations input{const_cast<void*>(x), features, false, dtype},
      output{y, features, false, dtype};
  const auto* const token_spans = reinterpret_cast<const TokenSpan*>(spans);
  Call call{blocks, decoder_inputs, sequences, token_spans, score_bias, input, output, threads};
  for (int64_t sequence = 0; sequence < sequences.count; ++sequence) {
    const int64_t tokens = call.span(sequence).tokens;
    std::memset(output.from(sequence * length + tokens, 0).data, 0,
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
