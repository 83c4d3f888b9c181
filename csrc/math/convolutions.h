// A stack of 4 x 4 convolutions of stride 2, as both back ends see it.
#pragma once

#include "math/layers.h"

namespace groupdis {

// Where images lie in a buffer, with their channels last. Offsets count values.
struct Layout {
  int64_t origin, line, image;

  int64_t at(int64_t n, int64_t y) const { return origin + n * image + y * line; }
};

// The size of the images between two layers.
struct Level {
  int64_t channels, height, width;

  int64_t pixels() const { return height * width; }
  int64_t line() const { return width * channels; }
  int64_t values() const { return height * line(); }
  Layout compact() const { return {0, line(), values()}; }

  // With a border of zeros, which neighbouring lines and images have in common.
  Layout bordered() const {
    const int64_t wider = line() + channels;
    return {wider + channels, wider, (height + 1) * wider};
  }

  int64_t bordered_size(int64_t images) const { return bordered().at(images, 0); }
};

// A tensor's images, which lie either in planes or with their channels last.
template <class T>
struct Images {
  T* data = nullptr;
  Level level{};
  bool planar = false;

  explicit operator bool() const { return data != nullptr; }
};

template <class T>
struct ConvolutionLayer {
  Level in, out;
  Images<const T> weight;  // one image of 4 x 4 for each channel of the small side
  const T* bias;
  Activation<Acc<T>> activation;
  T* saved;  // the activation's input, or null
  T *grad_weight, *grad_bias;

  bool doubles() const { return out.height > in.height; }
  Level big() const { return doubles() ? out : in; }
  Level small() const { return doubles() ? in : out; }
};

}  // namespace groupdis
