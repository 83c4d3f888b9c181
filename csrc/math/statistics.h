// Statistics of each column over a batch.
#pragma once

#include "math/functions.h"

namespace groupdis {

template <class V>
struct Moments {
  V mean, variance;
};

// Some columns `at` of a matrix, and the way down its rows. On the CPU, each launch row walks down
// its part of the columns. On CUDA, a launch row is a column, whose rows its team shares.
template <bool kShared, class Row, class At>
struct Down {
  using Value = typename At::Value;
  const Row& row;
  At at;
  int64_t rows;

  template <class Term>
  GD_FN Value average(const Term& term) const {
    const Element<Value> count = greater(rows, 1);
    if constexpr (kShared) {
      return row.sum(rows, [&](auto i) GD_LAMBDA { return term(i.column); }) / count;
    } else {
      return sum_rows(at, rows, term) / count;
    }
  }

  template <class Body>
  GD_FN void each(const Body& body) const {
    if constexpr (kShared) {
      row.each(rows, [&](auto i) GD_LAMBDA { body(i.column); });
    } else {
      for (int64_t i = 0; i < rows; ++i) body(i);
    }
  }

  template <class A>
  GD_FN Moments<Value> moments(Matrix<const A> x) const {
    const auto mean = average([&](int64_t i) GD_LAMBDA { return at.load(x[i]); });
    return {mean, average([&](int64_t i) GD_LAMBDA {
              const auto offset = at.load(x[i]) - mean;
              return offset * offset;
            })};
  }
};

// Runs rule(down) on all columns.
template <bool kShared, class Rule>
struct ByColumn {
  Rule rule;
  int64_t rows, width, parts;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const auto run = [&](auto at)
                         GD_LAMBDA { rule(Down<kShared, Row, decltype(at)>{row, at, rows}); };
    if constexpr (kShared) {
      run(row.column(row.index));
    } else {
      int64_t turn = 0;
      row.each(width, [&](auto at) GD_LAMBDA {
        if (turn++ % parts == row.index) run(at);
      });
    }
  }
};

// out = (x - mean) / sqrt(variance + epsilon) or, given the gradient of that, the gradient of x.
template <class A>
struct Standardize {
  Matrix<const A> x, grad;
  A epsilon;
  Matrix<A> out;

  template <class Columns>
  GD_FN void operator()(const Columns& down) const {
    const auto at = down.at;
    const auto moments = down.moments(x);
    const auto scale = 1 / square_root(moments.variance + epsilon);
    const auto y = [&](int64_t i) GD_LAMBDA { return (at.load(x[i]) - moments.mean) * scale; };
    if (!grad) return down.each([&](int64_t i) GD_LAMBDA { at.store(out[i], y(i)); });
    const auto g = [&](int64_t i) GD_LAMBDA { return at.load(grad[i]); };
    const auto shift = down.average(g);
    const auto along = down.average([&](int64_t i) GD_LAMBDA { return g(i) * y(i); });
    down.each([&](int64_t i)
                  GD_LAMBDA { at.store(out[i], (g(i) - shift - y(i) * along) * scale); });
  }
};

// Moves `signal` toward the variance of mu, and `noise` toward the mean of exp(logvar).
template <class A>
struct TrackSignal {
  Matrix<const A> mu, logvar;
  A rate;
  A *signal, *noise;

  template <class Columns>
  GD_FN void operator()(const Columns& down) const {
    const auto at = down.at;
    const auto strong = down.moments(mu).variance;
    const auto weak =
        down.average([&](int64_t i) GD_LAMBDA { return exponential(at.load(logvar[i])); });
    if (!down.row.leads()) return;
    at.store(signal, at.load(signal) + rate * (strong - at.load(signal)));
    at.store(noise, at.load(noise) + rate * (weak - at.load(noise)));
  }
};

// For one code: marks the columns whose signal over noise is `share` of the best, or `enough`.
template <class A>
struct MarkSignal {
  const A *signal, *noise;
  int64_t width;
  A share, enough;
  A* mask;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const auto ratio = [&](auto at) GD_LAMBDA { return at.load(signal) / at.load(noise); };
    const A limit = at_most(share * row.largest(width, ratio), enough);
    row.each(width, [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      at.store(mask, choose(limit <= ratio(at), splat<V>(1), V{}));
    });
  }
};

}  // namespace groupdis
