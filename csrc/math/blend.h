// Corrects a picture by two others, which are read at the same displaced points:
//
//   out = base + rest + gate0 (first(p + shift) - base) + gate1 (second(p + shift) - base)
//
// A launch row is one line of one image.
#pragma once

#include "math/images.h"

namespace groupdis {

template <class A>
struct Blend {
  static constexpr int64_t kShiftsAndGates = 4;
  const A *base, *first, *second;  // (images, channels, height, width)
  const A* steering;  // the planes: shift across, shift down, two gates, and the rest by channel
  int64_t channels;
  int32_t height, width;
  A reach;  // pixels for a shift of 1

  // Without `upstream`, `out` gets the picture, and otherwise the gradient of the steering.
  const A* upstream;
  A* out;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t pixels = int64_t{height} * width, image = row.index / height;
    const int64_t y = row.index % height, planes = image * channels * pixels;
    const int64_t line = planes + y * width, steered = line + image * kShiftsAndGates * pixels;
    row.each(width, [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      const auto plane = [&](int64_t k) GD_LAMBDA { return steered + k * pixels; };
      const V right = at.columns() + reach * at.load(steering + plane(0));
      const V low = A(y) + reach * at.load(steering + plane(1));
      const auto across = taps(within(right, width), width);
      const auto down = taps(within(low, height), height);
      const V corner = down.first * A(width) + across.first;
      const V gates[] = {at.load(steering + plane(2)), at.load(steering + plane(3))};
      V of_right{}, of_low{}, of_gates[] = {V{}, V{}};
      for (int64_t c = 0; c < channels; ++c) {
        const V own = at.load(base + line + c * pixels);
        V value = upstream ? at.load(upstream + line + c * pixels)
                           : own + at.load(steering + plane(kShiftsAndGates + c));
        GD_UNROLL(2)
        for (int k = 0; k < 2; ++k) {
          const auto p =
              at.gather_square((k ? second : first) + planes + c * pixels, corner, width);
          const V upper = across.weight0 * p.value[0] + across.weight1 * p.value[1];
          const V lower = across.weight0 * p.value[2] + across.weight1 * p.value[3];
          const V gap = down.weight0 * upper + down.weight1 * lower - own;
          if (!upstream) {
            value += gates[k] * gap;
            continue;
          }
          of_gates[k] += value * gap;
          of_low += value * gates[k] * (lower - upper);
          of_right +=
              value * gates[k] *
              (down.weight0 * (p.value[1] - p.value[0]) + down.weight1 * (p.value[3] - p.value[2]));
        }
        at.store(out + (upstream ? plane(kShiftsAndGates + c) : line + c * pixels), value);
      }
      if (!upstream) return;
      const auto inside = [&](V position, int32_t length, V slope) GD_LAMBDA {
        return choose(position > 0, choose(position < A(length - 1), reach * slope, V{}), V{});
      };
      at.store(out + plane(0), inside(right, width, of_right));
      at.store(out + plane(1), inside(low, height, of_low));
      at.store(out + plane(2), of_gates[0]);
      at.store(out + plane(3), of_gates[1]);
    });
  }
};

}  // namespace groupdis
