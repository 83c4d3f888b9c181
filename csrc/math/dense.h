// One dense layer of a stack, as both back ends see it: out = dropout(activation(in W' + bias)).
#pragma once

#include "math/layers.h"

namespace groupdis {

template <class T>
struct DenseLayer {
  int64_t inputs, outputs;
  Matrix<const T> weight;
  const T* bias;
  Activation<Acc<T>> activation;
  Dropout<Acc<T>> dropout;
  Matrix<const T> in;
  Matrix<T> out;
  Matrix<T> before;  // the activation's input; null if the backward pass can do without

  Matrix<const T> grad;  // of the activation's input
  Matrix<T> grad_in;     // null unless wanted
  // The activation that made `in`, and what gives its derivative. Null for the first layer.
  Activation<Acc<T>> earlier;
  Matrix<const T> earlier_saved;
  Matrix<T> grad_weight;
  T* grad_bias;

  // Each of these two takes sums for the columns `at`, counted from `column`.
  template <class At, class V>
  GD_FN void finish(int64_t row, int64_t column, At at, V sums) const {
    const V x = sums + at.load(bias + column);
    if (before) at.store(before[row] + column, x);
    at.store(out[row] + column, activation(x).value);
  }

  template <class At, class V>
  GD_FN void finish_backward(int64_t row, int64_t column, At at, V sums) const {
    if (earlier_saved) sums = sums * earlier(at.load(earlier_saved[row] + column)).slope;
    at.store(grad_in[row] + column, sums);
  }

  template <class At>
  GD_FN void sum_bias_gradient(At at, int64_t rows) const {
    at.store(grad_bias, sum_rows(at, rows, [&](int64_t i) GD_LAMBDA { return at.load(grad[i]); }));
  }

  // The kernel that applies this layer's dropout, in place, to its output or to that one's
  // gradient.
  GD_FN ReplayDropout<T> dropping(Matrix<T> values) const {
    return {values, dropout, values, outputs};
  }
};

// out = in, in another type, times the activation's derivative at `saved` if that is given.
template <class From, class To, class T>
struct Convert {
  Matrix<const From> in;
  Matrix<To> out;
  int64_t width;
  Matrix<const T> saved;
  Activation<Acc<T>> activation;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    row.each(width, [&](auto at) GD_LAMBDA {
      const auto x = at.load(in[row.index]);
      at.store(out[row.index], saved ? x * activation(at.load(saved[row.index])).slope : x);
    });
  }
};

}  // namespace groupdis
