// How Python describes a convolution to `convolve`. Nothing here owns memory.
#pragma once

#include <array>

#include "blocks.h"

namespace tsx::cpu {

// One spatial dimension. `padding` is that before the first pixel; it holds zeros.
struct Axis {
  int64_t input, output, kernel, stride, padding, dilation;
};

// (x - mean) / sqrt(variance + epsilon) * gain + shift, or nothing if `mean` has no data.
struct BatchNorm {
  Vector mean, variance, gain, shift;
  float epsilon;
};

// y = activation(norm(layer(patches of x)) + residual). A row of the layer is one filter: its
// group's input channels, and for each of those the kernel's taps. Unless the layer's input grid
// has a fixed range, that range is each image's own.
struct Convolution {
  Layer layer;
  int64_t groups;
  std::array<Axis, 3> axes;  // depth, height and width; a missing one has sizes of 1
  BatchNorm norm;
  Activation activation;
};

}  // namespace tsx::cpu
