// One minus the structural similarity (SSIM; Wang et al. 2004) over square windows, plus the mean
// absolute error. A launch row is one line of one plane.
#pragma once

#include "math/functions.h"

namespace groupdis {

constexpr int64_t kLikenessWindow = 7;

template <class A>
struct Likeness {
  const A *made, *wanted;  // planes of height x width, one after another
  int64_t height, width, window_height, window_width;
  A per_window, per_pixel;  // their weights in the loss
  // The loss's slopes in a window's means of a, of a b and of a^2, where a is `made`. They lie at
  // the window's first pixel. All else is zero, as are the `window_height` lines before the first,
  // so a pixel sums over its windows without a test for the border. Null if no gradient is wanted.
  Matrix<A> slopes;

  GD_FN A* slope(int which, int64_t line) const {
    return slopes[which] + (line + window_height) * width;
  }
};

// The first `window_height` rows only clear the lines before the first.
template <class A>
struct CompareWindows {
  Likeness<A> job;
  A* partial;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t line = row.index - job.window_height, width = job.width;
    const bool fits = line >= 0 && line % job.height + job.window_height <= job.height;
    const int64_t windows = fits ? width - job.window_width + 1 : 0;
    for (int which = 0; job.slopes && which < 3; ++which) {
      row.each(width - windows, [&](auto at) GD_LAMBDA {
        at.store(job.slope(which, line) + windows, typename decltype(at)::Value{});
      });
    }
    if (line < 0) return;
    const A *a = job.made + line * width, *b = job.wanted + line * width;
    const A share = 1 / A(job.window_height * job.window_width);
    const A unlike = row.sum(windows, [&](auto at) GD_LAMBDA {
      typename decltype(at)::Value m{}, n{}, products{}, squares{};
      for (int64_t y = 0; y < job.window_height; ++y) {
        for (int64_t x = y * width; x < y * width + job.window_width; ++x) {
          const auto first = at.load(a + x), second = at.load(b + x);
          m += first, n += second, products += first * second;
          squares += first * first + second * second;
        }
      }
      m = m * share, n = n * share;
      const auto both = m * n, apart = m * m + n * n;
      const auto per_level = 1 / (apart + A(1e-4));
      const auto per_variance = 1 / (squares * share - apart + A(9e-4));
      const auto level = (2 * both + A(1e-4)) * per_level;
      const auto structure = (2 * (products * share - both) + A(9e-4)) * per_variance;
      if (job.slopes) {
        const A weight = -2 * job.per_window * share;
        const auto of_products = weight * level * per_variance;
        const auto of_level = weight * structure * per_level * (n - level * m);
        at.store(job.slope(0, line), of_level + of_products * (structure * m - n));
        at.store(job.slope(1, line), of_products);
        at.store(job.slope(2, line), -of_products * structure);
      }
      return 1 - level * structure;
    });
    const A error =
        row.sum(width, [&](auto at) GD_LAMBDA { return magnitude(at.load(a) - at.load(b)); });
    if (row.leads()) partial[line] = job.per_window * unlike + job.per_pixel * error;
  }
};

template <class A>
struct LikenessGradient {
  Likeness<A> job;
  const A* upstream;  // or null
  A* grad;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t start = row.index * job.width;
    const A scale = upstream ? *upstream : 1;
    row.each(job.width, [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      V of_mean{}, of_products{}, of_squares{};
      for (int64_t line = row.index; line > row.index - job.window_height; --line) {
        for (int64_t x = 0; x < job.window_width; ++x) {
          of_mean += at.load(job.slope(0, line) - x);
          of_products += at.load(job.slope(1, line) - x);
          of_squares += at.load(job.slope(2, line) - x);
        }
      }
      const V a = at.load(job.made + start), b = at.load(job.wanted + start);
      const V step = splat<V>(job.per_pixel),
              of_error = choose(a > b, step, choose(a < b, -step, V{}));
      at.store(grad + start, scale * (of_mean + of_products * b + of_squares * a + of_error));
    });
  }
};

}  // namespace groupdis
