// How each row x compares with m, the mean of the other rows of its group, whose size is n.
//
// Its product is x . m, or 0 if it is alone. Its distance is d = (1 - 1 / n) |x - m|^2, whose
// expectation is the variance within the group, and its spread is near * log(1 + d / near).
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
  Matrix<A> terms;  // (3, rows): product, spread and distance

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    const A distance = fellows.distance(row);
    const A product = row.sum(fellows.width, [&](auto at) GD_LAMBDA {
      return at.load(fellows.x[i]) * at.load(fellows.mean[i]);
    });
    if (!row.leads()) return;
    terms[0][i] = fellows.sizes[i] > 1 ? product : 0;
    terms[1][i] = fellows.near * log1p(distance / fellows.near);
    terms[2][i] = distance;
  }
};

// Divides the mean distance by the batch's total variance.
template <class A>
struct ShareOfVariance {
  Columns<A> columns;
  int64_t width;
  const A* distance;
  A* share;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const A total = row.sum(width, [&](auto at) GD_LAMBDA { return columns.moments(at).variance; });
    if (row.leads()) *share = *distance / at_least(total, A(1e-12));
  }
};

// The gradient of x is `direct`, plus the fellows' mean of `through`.
template <class A>
struct CompareFellowsBackward {
  Fellows<A> fellows;
  Matrix<const A> grad_mean;  // each of the three is null if unused
  const A *grad_product, *grad_spread;
  Matrix<A> direct, through;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    const A product = grad_product && fellows.sizes[i] > 1 ? *grad_product / fellows.rows : 0;
    A pull = 0;
    if (grad_spread) {
      pull = 2 * fellows.shrink(i) / (1 + fellows.distance(row) / fellows.near);
      pull *= *grad_spread / fellows.rows;
    }
    row.each(fellows.width, [&](auto at) GD_LAMBDA {
      const auto x = at.load(fellows.x[i]), mean = at.load(fellows.mean[i]);
      const auto of_mean = product * x - pull * (x - mean);
      at.store(direct[i], product * mean + pull * (x - mean));
      at.store(through[i], grad_mean ? of_mean + at.load(grad_mean[i]) : of_mean);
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
