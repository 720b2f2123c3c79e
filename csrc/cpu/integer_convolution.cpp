// Convolutions of channels-first float32 images, on the products of packed weights.
//
// Pixels are the tokens, and so the lanes. An image is quantized once, to bytes in planes where
// each column of the weight is an offset (convolution_planes.h). An integer product reads a tile of
// pixels straight from those, so no matrix of all patches exists. What follows the product is
// applied to each block of rows while its sums are in cache.
#include <cmath>

#include "convolution_planes.h"
#include "elementwise.h"
#include "teams.h"
#include "token_grids.h"

namespace tsx::cpu::TSX_ISA {
namespace {

// The most pixels in a tile. Fewer are taken of floats, whose patches should stay in L2.
constexpr int64_t kMostPixels = 256, kLeastPixels = 64, kTileFloats = 1 << 17;
// Up to here, the integer products take each token on its own, and only as floats.
constexpr int64_t kFewPixels = 8;

// The bias and the norm of each filter, as one multiplication and one addition.
struct Affine {
  float factor, term;

  Affine(const Convolution& convolution, int64_t row) {
    const auto entry = [&](Vector vector, float absent) {
      return splat_entry(vector, row, absent)[0];
    };
    const BatchNorm& norm = convolution.norm;
    factor = entry(norm.gain, 1) / std::sqrt(entry(norm.variance, 1) + norm.epsilon);
    term = (entry(convolution.layer.bias, 0) - entry(norm.mean, 0)) * factor + entry(norm.shift, 0);
  }
};

// Finishes `rows` of a tile's sums into y. Both y and any `residual` have rows `stride` apart.
// `poison` is 0, or NaN for an image that could not be quantized.
TSX_NOINLINE void finish(Activation activation, const Affine* affine, float poison,
                         const Activations sums, const float* residual, float* y, int64_t stride,
                         int64_t rows, int64_t pixels) {
  constexpr int64_t kRowsAhead = 6;  // no prefetcher follows such short runs
  with_activation(activation, [&](auto activate) TSX_LAMBDA {
    for (int64_t row = 0; row < rows; ++row, y += stride) {
      const float* const source = static_cast<const float*>(sums.data) + row * sums.stride;
      const float* const added = residual ? residual + row * stride : nullptr;
      const float factor = affine[row].factor, term = affine[row].term + poison;
      for_each_vector(pixels, [&](int64_t at, int64_t count) TSX_LAMBDA {
        __builtin_prefetch(y + kRowsAhead * stride + at, 1);
        Floats value = load_floats(source + at) * factor + term;
        if (added)
          __builtin_prefetch(added + kRowsAhead * stride + at),
              value += load_floats(added + at, count);
        store_floats(y + at, activate(value), count);
      });
    }
  });
}

// All that is the same for each image of a call.
struct Convolver {
  const Convolution& convolution;
  const std::array<Axis, 3>& axes = convolution.axes;
  const int64_t input_pixels = axes[0].input * axes[1].input * axes[2].input;
  const int64_t area = axes[1].output * axes[2].output, pixels = axes[0].output * area;
  const Product sample = Step(convolution.layer, std::min(area, kMostPixels)).product;
  // These are all of one group.
  const int64_t cols = sample.encoding->cols, rows = convolution.layer.rows / convolution.groups;
  const int64_t channels = cols / (axes[0].kernel * axes[1].kernel * axes[2].kernel);

  const int64_t most = sample.input_grid.bits
                           ? kMostPixels
                           : std::clamp(kTileFloats / cols, kLeastPixels, kMostPixels);
  const int64_t tile = std::min(round_up(ceil_div(area, ceil_div(area, most)), 2 * kLanes), area);
  const int64_t tiles = ceil_div(area, tile);
  const int64_t blocks = ceil_div(rows, sample.row_step);
  const int64_t image_size = convolution.groups * channels * input_pixels;
  const Planes planes{axes};
  const Scratch offsets{cols * int64_t{sizeof(int64_t)}};
  std::vector<Affine> affine{};

  explicit Convolver(const Convolution& own) : convolution(own) {
    planes.find_offsets(channels, offsets.data<int64_t>());
    for (int64_t row = 0; row < own.layer.rows; ++row) affine.emplace_back(own, row);
  }

  void run(const float* x, const float* residual, float* y, int threads) const {
    GridParams grid = convolution.layer.input_grid;
    if (grid.bits) {
      const TokenRanges range = range_of(x, threads);
      const TokenGrids fitted(grid, range);
      const bool is_finite = !std::isnan(fitted.scale[0]);
      if (grid.scale <= 0)
        grid.scale = fitted.scale[0], grid.zero_point = is_finite ? fitted.zero[0] : 0;
      if (is_finite && sample.input_grid.bits && tile > kFewPixels) {
        const auto to_codes = [fitted](const float* source, int64_t count, uint8_t* target) {
          const Ints zero = round_to_ints(fitted.zero);
          for_each_vector(count, [&](int64_t at, int64_t n) TSX_LAMBDA {
            const Ints levels = round_to_ints(fitted.ratio(load_floats(source + at, n)));
            store(target + at, to_bytes(levels + zero));
          });
        };
        return multiply(x, to_codes, uint8_t(fitted.zero[0]), grid, residual, y, threads);
      }
    }
    multiply(x, std::copy_n<const float*, int64_t, float*>, 0.0f, grid, residual, y, threads);
  }

  // Returns the range of a whole image, in every lane.
  TokenRanges range_of(const float* x, int threads) const {
    TokenRanges all;
    std::mutex merging;
    parallel_for(image_size, threads_for(image_size / 4, threads), [&](int64_t begin, int64_t end) {
      TokenRanges own;
      for_each_vector(end - begin, [&](int64_t at, int64_t count) TSX_LAMBDA {
        own.include(load_floats(x + begin + at, count));
      });
      const std::lock_guard lock(merging);
      all = {max(all.high, splat(reduce_max(own.high))),
             max(all.low, Words{} + reduce_max(own.low))};
    });
    return all;
  }

  // Makes planes of T, by convert(floats, count, target), and multiplies them.
  template <class T, class Convert>
  void multiply(const float* x, const Convert& convert, T padding, const GridParams& grid,
                const float* residual, float* y, int threads) const {
    const int64_t all_channels = convolution.groups * channels, size = planes.channel_size();
    const Scratch image(all_channels * size * sizeof(T));
    parallel_for(all_channels, threads_for(image_size, threads), [&](int64_t begin, int64_t end) {
      const Scratch channel((input_pixels + Planes::kMargin) * sizeof(T));
      for (int64_t c = begin; c < end; ++c) {
        convert(x + c * input_pixels, input_pixels, channel.data<T>());
        planes.spread(channel.data<T>(), padding, image.data<T>() + c * size);
      }
    });

    // A unit is one tile, at one depth, of one group. Threads may split its blocks of rows.
    const int64_t units = convolution.groups * axes[0].output * tiles;
    const auto take_share = [&](int64_t begin, int64_t end) {
      Layer layer = convolution.layer;
      layer.input_grid = grid, layer.bias = {};
      for (int64_t unit = begin / blocks; unit * blocks < end; ++unit) {
        const int64_t first = unit % tiles * tile, depth = unit / tiles % axes[0].output;
        const int64_t group = unit / tiles / axes[0].output, step = sample.row_step;
        const int64_t row = std::max<int64_t>(begin - unit * blocks, 0) * step;
        layer.first_row = group * rows + row;
        layer.rows = std::min(rows, (end - unit * blocks) * step) - row;
        const T* const source =
            image.data<T>() + group * channels * size + depth * planes.depth_step() + first;
        const int64_t at = layer.first_row * pixels + depth * area + first;
        multiply_tile(layer, source, std::min(tile, area - first),
                      residual ? residual + at : nullptr, y + at);
      }
    };
    parallel_for(units * blocks, threads_for(axes[0].output * tiles * sample.work, threads),
                 take_share);
  }

  void multiply_tile(const Layer& layer, const uint8_t* codes, int64_t count, const float* residual,
                     float* y) const {
    const Product product = Step(layer, tile).product;
    const int64_t step = product.row_step, end = layer.first_row + layer.rows;
    const Scratch scratch(product.scratch_bytes);
    const OwnedBatches sums(1, step, product.max_tokens, true);
    for (int64_t pixel = 0; pixel < count; pixel += product.max_tokens) {
      Operands operands{
          {}, sums[0], {}, std::min(product.max_tokens, count - pixel), scratch.data()};
      operands.coded = {codes + pixel, offsets.data<int64_t>()};
      for (int64_t row = layer.first_row, next; row < end;
           row = next, operands.reuses_input = true) {
        next = std::min(end, (row / step + 1) * step);
        product.run(operands, row, next);
        const int64_t at = (row - layer.first_row) * pixels + pixel;
        finish(convolution.activation, &affine[row], 0, sums[0], residual ? residual + at : nullptr,
               y + at, pixels, next - row, operands.tokens);
      }
    }
  }

  void multiply_tile(const Layer& layer, const float* values, int64_t count, const float* residual,
                     float* y) const {
    const OwnedBatches patches(1, cols, tile, true), sums(1, layer.rows, tile, true);
    for (int64_t column = 0; column < cols; ++column) {
      const float* const source = values + offsets.data<int64_t>()[column];
      float* const target = patches.data + column * patches.stride;
      for_each_vector(count, [&](int64_t at, int64_t n)
                                 TSX_LAMBDA { store(target + at, load_floats(source + at, n)); });
    }
    Steps{{Step(layer, tile)}}.run(0, layer.rows, patches[0], sums[0], count);
    finish(convolution.activation, &affine[layer.first_row], 0 * layer.input_grid.scale, sums[0],
           residual, y, pixels, layer.rows, count);
  }
};

}  // namespace

void convolve(const Convolution& convolution, int64_t images, const float* x, const float* residual,
              float* y, int threads) {
  const Convolver convolver(convolution);
  const int64_t outputs = convolution.layer.rows * convolver.pixels;
  const bool shares_images = images % threads == 0 || images >= 4 * threads;
  parallel_for(images, shares_images ? threads : 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      convolver.run(x + i * convolver.image_size, residual ? residual + i * outputs : nullptr,
                    y + i * outputs, shares_images ? 1 : threads);
    }
  });
}

}  // namespace tsx::cpu::TSX_ISA
