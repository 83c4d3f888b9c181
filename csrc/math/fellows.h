// How each row x compares with m, the mean of the other rows of its group, whose size is n.
//
// Its distance is d = (1 - 1 / n) |x - m|^2, whose expectation is the variance within the group,
// and its spread is near * log(1 + d / near).
#pragma once

#include <cmath>

#include "math/statistics.h"

namespace groupdis {

template <class A>
struct Fellows {
  Matrix<const A> x, mean;
  const A* sizes;
  int64_t rows, width;
  A near;

  GD_FN A shrink(int64_t i) const { return 1 - 1 / sizes[i]; }

  template <class Row>
  GD_FN A distance(const Row& row) const {
    return shrink(row.index) * row.sum(width, [&](auto at) GD_LAMBDA {
      const auto gap = at.load(x[row.index]) - at.load(mean[row.index]);
      return gap * gap;
    });
  }
};

template <class A>
struct CompareFellows {
  Fellows<A> fellows;
  A* spreads;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const A distance = fellows.distance(row);
    if (row.leads()) spreads[row.index] = fellows.near * log1p(distance / fellows.near);
  }
};

// The gradient of x is `direct`, plus the fellows' mean of `through`.
template <class A>
struct CompareFellowsBackward {
  Fellows<A> fellows;
  Matrix<const A> grad_mean;  // this and the next are null if unused
  const A* grad_spread;
  Matrix<A> direct, through;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    A pull = 0;
    if (grad_spread) {
      pull = 2 * fellows.shrink(i) / (1 + fellows.distance(row) / fellows.near);
      pull *= *grad_spread / fellows.rows;
    }
    row.each(fellows.width, [&](auto at) GD_LAMBDA {
      const auto own = pull * (at.load(fellows.x[i]) - at.load(fellows.mean[i]));
      at.store(direct[i], own);
      at.store(through[i], grad_mean ? at.load(grad_mean[i]) - own : -own);
    });
  }
};

template <class A>
struct AddTo {
  Matrix<A> total;
  Matrix<const A> more;
  int64_t width;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    row.each(width, [&](auto at) GD_LAMBDA {
      at.store(total[row.index], at.load(total[row.index]) + at.load(more[row.index]));
    });
  }
};

}  // namespace groupdis
