// The second half of a 4 x 4, stride-2 transposed convolution. A library product has turned each
// input pixel into a patch; here the patches that overlap each output pixel are added up.
#pragma once

#include "math/core.h"

namespace groupdis {

// A launch row is one line of one output image.
template <class T>
struct FoldPatches {
  const T* patches;  // (images, height, width, 4, 4, channels)
  T* out;            // (images, out_height, out_width, channels)
  int64_t height, width, out_height, out_width, channels;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t image = row.index / out_height, line = row.index % out_height;
    // Position p takes tap (p + 1) % 2 of input (p + 1) / 2, and the tap 2 on of the input before.
    const int64_t y = (line + 1) / 2, patch = 16 * channels;
    const int64_t start = (image * height + y) * width * patch + (line + 1) % 2 * 4 * channels;
    const int64_t left = 2 * channels - patch, up = 8 * channels - width * patch;
    row.each(channels, [&](auto at) GD_LAMBDA {
      for (int64_t column = 0; column < out_width; ++column) {
        const int64_t x = (column + 1) >> 1;
        const int64_t tap = start + x * patch + ((column + 1) & 1) * channels;
        typename decltype(at)::Value total{};
        if (y < height && x < width) total += at.load(patches + tap);
        if (y < height && x > 0) total += at.load(patches + (tap + left));
        if (y > 0 && x < width) total += at.load(patches + (tap + up));
        if (y > 0 && x > 0) total += at.load(patches + (tap + up + left));
        at.store(out + (row.index * out_width + column) * channels, total);
      }
    });
  }
};

}  // namespace groupdis
