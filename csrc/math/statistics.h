// Statistics of each column over a batch. A batch is short, so one launch row walks down all of it.
#pragma once

#include "math/functions.h"

namespace groupdis {

template <class V>
struct Moments {
  V mean, variance;
};

template <class A>
struct Columns {
  Matrix<const A> x;
  int64_t rows;

  template <class At, class Term>
  GD_FN auto average(At at, const Term& term) const {
    return sum_rows(at, rows, term) / A(greater(rows, 1));
  }

  template <class At>
  GD_FN Moments<typename At::Value> moments(At at) const {
    const auto mean = average(at, [&](int64_t i) GD_LAMBDA { return at.load(x[i]); });
    return {mean, average(at, [&](int64_t i) GD_LAMBDA {
              const auto offset = at.load(x[i]) - mean;
              return offset * offset;
            })};
  }
};

// out = (x - mean) / sqrt(variance + epsilon) or, given the gradient of that, the gradient of x.
template <class A>
struct Standardize {
  Columns<A> columns;
  int64_t width;
  A epsilon;
  Matrix<const A> grad;
  Matrix<A> out;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    row.each(width, [&](auto at) GD_LAMBDA {
      const auto moments = columns.moments(at);
      const auto scale = 1 / square_root(moments.variance + epsilon);
      const auto y = [&](int64_t i)
                         GD_LAMBDA { return (at.load(columns.x[i]) - moments.mean) * scale; };
      if (!grad) {
        for (int64_t i = 0; i < columns.rows; ++i) at.store(out[i], y(i));
        return;
      }
      const auto g = [&](int64_t i) GD_LAMBDA { return at.load(grad[i]); };
      const auto shift = columns.average(at, g);
      const auto along = columns.average(at, [&](int64_t i) GD_LAMBDA { return g(i) * y(i); });
      for (int64_t i = 0; i < columns.rows; ++i) {
        at.store(out[i], (g(i) - shift - y(i) * along) * scale);
      }
    });
  }
};

// For one code: moves `signal` toward the variance of mu and `noise` toward the mean of
// exp(logvar), and marks the columns whose ratio of the two is `share` of the best, or `enough`.
template <class A>
struct TrackSignal {
  Columns<A> mu;
  Matrix<const A> logvar;
  int64_t width;
  A rate, share, enough;
  A *signal, *noise, *mask;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const A best = row.largest(width, [&](auto at) GD_LAMBDA {
      const auto variance =
          mu.average(at, [&](int64_t i) GD_LAMBDA { return exponential(at.load(logvar[i])); });
      const auto strong = at.load(signal) + rate * (mu.moments(at).variance - at.load(signal));
      const auto weak = at.load(noise) + rate * (variance - at.load(noise));
      at.store(signal, strong);
      at.store(noise, weak);
      return strong / weak;
    });
    const A limit = at_most(share * best, enough);
    row.each(width, [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      at.store(mask, choose(limit <= at.load(signal) / at.load(noise), splat<V>(1), V{}));
    });
  }
};

}  // namespace groupdis
