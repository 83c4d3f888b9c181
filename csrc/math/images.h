// Builds a training batch from uint8 images in one pass: gather, warp, colour, convert.
// A launch row is one image of the batch, and its columns are the pixels of a plane.
#pragma once

#include "math/functions.h"

namespace groupdis {

template <class T>
struct Batch {
  const uint8_t* images;  // (count, channels, height, width)
  const int64_t* index;
  const float* colors;  // (batch, out_channels), or null
  T* out;               // (batch, out_channels, height, width)
  int64_t channels, out_channels;
  int32_t height, width;

  GD_FN int64_t pixels() const { return int64_t{height} * width; }

  // Fills image i's planes from read(plane of the source image). A grey image is read only once.
  template <class At, class Read>
  GD_FN void write(At at, int64_t i, const Read& read) const {
    const uint8_t* image = images + index[i] * channels * pixels();
    typename At::Value value{};
    for (int64_t c = 0; c < out_channels; ++c) {
      if (c < channels) value = read(image + c * pixels()) / 255;
      const int64_t plane = i * out_channels + c;
      at.store(out + plane * pixels(), colors ? value * Acc<T>(colors[plane]) : value);
    }
  }
};

template <class T>
struct GatherImages {
  Batch<T> batch;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    row.each(batch.pixels(), [&](auto at) GD_LAMBDA {
      batch.write(at, row.index, [&](const uint8_t* plane) GD_LAMBDA { return at.load(plane); });
    });
  }
};

// Two neighbouring pixels along one axis, and their bilinear weights.
template <class V>
struct Taps {
  V first, weight0, weight1;
};

// The pair always lies inside the image, which is at least 2 pixels long. A tent function then
// gives zero padding without a test. A NaN position reads pixel 0 and gives NaN weights.
template <class V>
GD_FN Taps<V> taps(V position, int32_t length) {
  const V inside = at_most(choose(position > 0, position, V{}), splat<V>(length - 2));
  const V first = truncated(inside), offset = position - first;
  return {first, at_least(1 - magnitude(offset), V{}), at_least(1 - magnitude(offset - 1), V{})};
}

// The nearest position on an axis of this length. Reading there repeats the edge beyond it.
template <class V>
GD_FN V within(V position, int32_t length) {
  return at_most(at_least(position, V{}), splat<V>(length - 1));
}

template <class T>
struct WarpImages {
  Batch<T> batch;
  // (batch, 2, 3): from an output pixel to where it is read, both as (x, y) from the image's
  // centre.
  const float* maps;
  bool repeats_edge;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    using A = Acc<T>;
    const float* map = maps + row.index * 6;
    const A xx = map[0], xy = map[1], yx = map[3], yy = map[4];
    const A width = batch.width, centre_x = (width - 1) / 2, centre_y = A(batch.height - 1) / 2;
    const A shift_x = map[2] + centre_x, shift_y = map[5] + centre_y, per_width = 1 / width;
    row.each(batch.pixels(), [&](auto at) GD_LAMBDA {
      const auto pixel = at.columns();
      const auto line = truncated((pixel + A(0.5)) * per_width);
      const auto x = pixel - line * width - centre_x, y = line - centre_y;
      const auto read = [&](auto position, int32_t length) GD_LAMBDA {
        return taps(repeats_edge ? within(position, length) : position, length);
      };
      const auto across = read(xx * x + (xy * y + shift_x), batch.width);
      const auto down = read(yx * x + (yy * y + shift_y), batch.height);
      const auto corner = down.first * width + across.first;
      batch.write(at, row.index, [&](const uint8_t* plane) GD_LAMBDA {
        const auto p = at.gather_square(plane, corner, batch.width);
        return down.weight0 * (across.weight0 * p.value[0] + across.weight1 * p.value[1]) +
               down.weight1 * (across.weight0 * p.value[2] + across.weight1 * p.value[3]);
      });
    });
  }
};

// Pixel numbers are held in floats, and the line is found by a multiplication that is exact up to
// here.
constexpr int64_t kMaxWarpPixels = int64_t{1} << 22;

}  // namespace groupdis
