// The layouts that convolutions on the CPU work in, and the copies to and from tensors' layouts.
#pragma once

#include <algorithm>

#include "cpu/launch.h"
#include "cpu/tile.h"
#include "math/convolutions.h"

namespace groupdis {

// Calls body(image, y) for each line of `count` images, which cost about `cost` additions a value.
template <class Body>
void each_line(Level level, int64_t count, int64_t cost, const Body& body) {
  share_range(count * level.height, count * level.values() * cost, [&](int64_t begin, int64_t end) {
    const Body own = body;  // which no store can change
    int64_t n = begin / level.height, y = begin % level.height;
    for (int64_t i = begin; i < end; ++i) {
      own(n, y);
      if (++y == level.height) ++n, y = 0;
    }
  });
}

// Writes the part of the border that follows line y of image n, and for a first line what precedes.
template <class T>
GD_FN void close_line(Level level, int64_t n, int64_t y, T* bordered) {
  const Layout layout = level.bordered();
  const auto clear = [](T* from, int64_t count) GD_LAMBDA {
    CpuRow<Acc<T>>{}.each(
        count, [&](auto at) GD_LAMBDA { at.store(from, typename decltype(at)::Value{}); });
  };
  if (n == 0 && y == 0) clear(bordered, layout.origin);
  const int64_t next_line = y + 1 == level.height ? layout.line : 0;
  clear(bordered + layout.at(n, y) + level.line(), level.channels + next_line);
}

// Copies one image from planes to channels last, or back. The compiler turns the loop over a known
// number of channels into shuffles.
template <bool kToPlanes, class T>
void reorder(Level level, const T* from, T* to) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  const Bits* __restrict source = reinterpret_cast<const Bits*>(from);
  Bits* __restrict target = reinterpret_cast<Bits*>(to);
  const int64_t pixels = level.pixels();
  const auto copy = [&](auto channels) GD_LAMBDA {
    for (int64_t p = 0; p < pixels; ++p) {
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t in_planes = c * pixels + p, in_pixels = p * channels + c;
        target[kToPlanes ? in_planes : in_pixels] = source[kToPlanes ? in_pixels : in_planes];
      }
    }
  };
  level.channels == 3 ? copy(std::integral_constant<int64_t, 3>()) : copy(level.channels);
}

// Returns images [first, first + count) with their channels last, in `spare` if need be.
template <class T>
const T* read_run(Images<const T> images, int64_t first, int64_t count, T* spare) {
  const int64_t size = images.level.values();
  if (!images.planar) return images.data + first * size;
  for (int64_t n = 0; n < count; ++n) {
    reorder<false>(images.level, images.data + (first + n) * size, spare + n * size);
  }
  return spare;
}

// Sets those images to what fill(buffer) writes with channels last.
template <class T, class Fill>
void write_run(Images<T> images, int64_t first, int64_t count, T* spare, const Fill& fill) {
  const int64_t size = images.level.values();
  fill(images.planar ? spare : images.data + first * size);
  for (int64_t n = 0; images.planar && n < count; ++n) {
    reorder<true>(images.level, spare + n * size, images.data + (first + n) * size);
  }
}

}  // namespace groupdis
