// An image in the form in which every column of a convolution's weight is an offset.
//
// A column is one channel at one tap of the kernel. Each channel is padded and split by the phases
// of the strides into planes, so that a tap's inputs for all output pixels lie in one run:
//
//     3 x 3, stride 1       plane 0: shifted right     plane 1: as it is     plane 2: shifted left
//                             0 0 0                      0 0 0                 0 0 0
//       a b c                 0 a b   <- tap (1, 0)      a b c                 b c 0
//       d e f                 0 d e      begins here     d e f                 e f 0
//                             0 0 0                      0 0 0                 0 0 0
//
// Taps above each other share a plane. Those side by side cannot, unless the output is one row: a
// plane's rows must be as long as the output's, or the product would compute pixels between them.
#pragma once

#include "convolution.h"
#include "scratch.h"
#include "simd.h"

namespace tsx::cpu::TSX_ISA {

// Where the taps along one axis find their inputs.
struct Taps {
  struct Start {
    int64_t pixel;  // of the input; a plane holds that one and every `stride`th after it
  };
  struct Place {
    int64_t plane, shift;
  };
  std::vector<Start> planes;
  std::vector<Place> places;  // of each tap
  int64_t length;             // of a plane

  Taps(const Axis& axis, bool share_planes) : length(axis.output) {
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      const int64_t shift = share_planes ? tap * axis.dilation / axis.stride : 0;
      const int64_t pixel = tap * axis.dilation - shift * axis.stride - axis.padding;
      size_t plane = 0;
      while (plane < planes.size() && planes[plane].pixel != pixel) ++plane;
      if (plane == planes.size()) planes.push_back({pixel});
      places.push_back({int64_t(plane), shift});
      length = axis.output + shift;
    }
  }
};

// Sizes and offsets are in elements: bytes for codes, or floats. Copies are made of whole vectors,
// so each buffer has `kMargin` to spare.
class Planes {
 public:
  static constexpr int64_t kMargin = 4 * kLanes;

  explicit Planes(const std::array<Axis, 3>& axes)
      : depth_(axes[0]),
        height_(is_pointwise(axes) ? Axis{1, 1, 1, 1, 0, 1} : axes[1]),
        width_(is_pointwise(axes) ? Axis{area(axes), area(axes), 1, 1, 0, 1} : axes[2]),
        rows_(height_, true),
        columns_(width_, height_.output == 1) {}

  // For each output depth, all planes of each input depth that it reads.
  int64_t channel_size() const { return padded_depth() * layer_size() + kMargin; }
  int64_t depth_step() const { return depth_.stride * layer_size(); }

  // Writes where each column's first output pixel reads, from the start of the first channel.
  void find_offsets(int64_t channels, int64_t* offsets) const {
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t tap = 0; tap < depth_.kernel; ++tap) {
        const int64_t layer = channel * channel_size() + tap * depth_.dilation * layer_size();
        for (const Taps::Place row : rows_.places) {
          for (const Taps::Place column : columns_.places) {
            const int64_t plane = column.plane * rows_.planes.size() + row.plane;
            *offsets++ = layer + plane * plane_size() + row.shift * columns_.length + column.shift;
          }
        }
      }
    }
  }

  // Spreads one channel over its planes. Each write runs over into what the next one replaces.
  template <class T>
  TSX_NOINLINE void spread(const T* channel, T padding, T* target) const {
    const Axis height = height_, width = width_;
    const int64_t length = columns_.length, rows = rows_.length;
    for (int64_t z = -depth_.padding; z < padded_depth() - depth_.padding; ++z) {
      for (const Taps::Start left : columns_.planes) {
        const auto reaching = [&](int64_t pixel) {
          return std::min(ceil_div(std::max<int64_t>(pixel - left.pixel, 0), width.stride), length);
        };
        const int64_t begin = reaching(0), end = reaching(width.input);
        const bool has_pixels = z >= 0 && z < depth_.input && begin < end;
        for (const Taps::Start top : rows_.planes) {
          for (int64_t row = 0, y = top.pixel; row < rows; ++row, y += height.stride) {
            if (has_pixels && y >= 0 && y < height.input) {
              const T* const source = channel + (z * height.input + y) * width.input;
              fill(target, begin, padding);
              copy(source + left.pixel + begin * width.stride, width.stride, end - begin,
                   target + begin);
              fill(target + end, length - end, padding);
            } else {
              fill(target, length, padding);
            }
            target += length;
          }
        }
      }
    }
  }

 private:
  static int64_t area(const std::array<Axis, 3>& axes) { return axes[1].input * axes[2].input; }
  static bool is_pointwise(const std::array<Axis, 3>& axes) {
    return std::all_of(axes.begin() + 1, axes.end(), [](const Axis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.input == axis.output;
    });
  }

  int64_t plane_size() const { return rows_.length * columns_.length; }
  int64_t layer_size() const { return columns_.planes.size() * rows_.planes.size() * plane_size(); }
  int64_t padded_depth() const {
    return (depth_.output - 1) * depth_.stride + (depth_.kernel - 1) * depth_.dilation + 1;
  }

  template <class T>
  static TSX_INLINE void fill(T* target, int64_t count, T value) {  // a code, or the float 0
    Words repeated = Words{} + uint32_t(value) * 0x01010101;
    keep_in_register(repeated);
    for (int64_t at = 0; at < count; at += sizeof(Words) / sizeof value)
      store(target + at, repeated);
  }

  template <class T>
  static TSX_INLINE void copy(const T* source, int64_t stride, int64_t count, T* target) {
    if (stride == 1) {
      for (int64_t at = 0; at < count; at += sizeof(Words) / sizeof(T)) {
        Words values = load<Words>(source + at);
        keep_in_register(values);  // or the loop becomes a call, which a short row cannot pay for
        store(target + at, values);
      }
    } else if (stride == 2 && sizeof(T) == 1) {
      for (int64_t at = 0; at < count; at += kLanes) {
        store(target + at, __builtin_convertvector(load<Halves>(source + 2 * at), Bytes));
      }
    } else {
      for (int64_t at = 0; at < count; ++at) target[at] = source[at * stride];
    }
  }

  const Axis depth_, height_, width_;
  const Taps rows_, columns_;
};

}  // namespace tsx::cpu::TSX_ISA
