// The squared maximum mean discrepancy between groups (Gretton et al. 2012): the mean kernel
// between fellows less that between strangers. The kernel is a mean of three Gaussians of the
// squared distance d, exp(-c d / mean d), where c is 1, 3 and 9 times the sharpness.
#pragma once

#include "math/functions.h"

namespace groupdis {

template <class A>
struct Discrepancy {
  static constexpr A kLeastMean = 1e-12;
  Matrix<const A> x;
  Matrix<A> columns;  // x, transposed
  Matrix<A> pairs;    // the squared distances, and then the loss's slopes in them
  const A *sizes, *numbers;
  Matrix<A> terms;  // (2, rows), to be summed into two of `sums`
  A* sums;          // of d, of the pairs of fellows, and of slope times d
  int64_t rows, width;
  A sharpness;

  GD_FN A mean_distance() const { return sums[0] / (A(rows) * A(rows)) + kLeastMean; }
};

template <class A>
struct ListColumns : Discrepancy<A> {
  template <class Row>
  GD_FN void operator()(const Row& row) const {
    for (int64_t k = 0; row.leads() && k < this->width; ++k) {
      this->columns[k][row.index] = this->x[row.index][k];
    }
  }
};

template <class A>
struct PairDistances : Discrepancy<A> {
  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    const A total = row.sum(this->rows, [&](auto at) GD_LAMBDA {
      const auto distance = sum_rows(at, this->width, [&](int64_t k) GD_LAMBDA {
        const auto gap = at.load(this->columns[k]) - this->x[i][k];
        return gap * gap;
      });
      at.store(this->pairs[i], distance);
      return distance;
    });
    if (row.leads()) this->terms[0][i] = total, this->terms[1][i] = this->sizes[i] - 1;
  }
};

template <class A>
struct PairKernels : Discrepancy<A> {
  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    const A fellows = this->sums[1], strangers = A(this->rows) * A(this->rows - 1) - fellows;
    const bool both = fellows > 0 && strangers > 0;
    const A of_fellow = both ? 1 / (3 * fellows) : 0, of_stranger = both ? -1 / (3 * strangers) : 0;
    const A rate = this->sharpness / this->mean_distance(), number = this->numbers[i];
    // The sum of weight * exp(-c d) over the three rates c, each times c to the given power.
    const auto weighted = [&](auto at, auto distance, A power) GD_LAMBDA {
      using V = decltype(distance);
      const auto fade = [&](A c) GD_LAMBDA {  // the cap keeps out subnormal numbers
        return decay(at_most(distance * (c * rate), splat<V>(Format<A>::kExpMax / 2)));
      };
      const V weight =
          choose(at.load(this->numbers) == number, splat<V>(of_fellow), splat<V>(of_stranger));
      return choose(at.columns() == A(i), V{}, weight) *
             (fade(1) + power * (fade(3) + power * fade(9)));
    };
    A* own = this->pairs[i];
    const A total = row.sum(this->rows, [&](auto at) GD_LAMBDA {
      const auto distance = at.load(own);
      if (!with_slopes) return weighted(at, distance, 1);
      const auto slope = weighted(at, distance, 3) * -rate;
      at.store(own, slope);
      return slope * distance;
    });
    if (row.leads()) this->terms[0][i] = total;
  }

  bool with_slopes;
};

template <class A>
struct DiscrepancyGradient : Discrepancy<A> {
  const A* upstream;
  Matrix<A> grad;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index, rows = this->rows;
    const A through_mean = this->sums[2] / (this->mean_distance() * A(rows) * A(rows));
    const A scale = 4 * *upstream;
    row.each(this->width, [&](auto at) GD_LAMBDA {
      const auto own = at.load(this->x[i]);
      at.store(grad[i], scale * sum_rows(at, rows, [&](int64_t j) GD_LAMBDA {
                          return (own - at.load(this->x[j])) * (this->pairs[i][j] - through_mean);
                        }));
    });
  }
};

}  // namespace groupdis
