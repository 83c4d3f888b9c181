// What follows a matrix product or a convolution: bias, activation and dropout, one pass each way.
#pragma once

#include "math/random.h"

namespace groupdis {

template <class A>
struct Dropout {
  A chance;
  const int64_t* key;

  // Calls body(at, factor), where the factor is 0 for a dropped element.
  template <bool kDrop, class Row, class Body>
  GD_FN void each(const Row& row, int64_t width, const Body& body) const {
    if constexpr (kDrop) {
      const A kept = 1 / (1 - chance);
      each_with_noise<Uniform>(row, width, *key, [&](auto at, auto uniform) GD_LAMBDA {
        using V = decltype(uniform);
        body(at, choose(uniform > chance, splat<V>(kept), V{}));
      });
    } else {
      row.each(width, [&](auto at) GD_LAMBDA { body(at, A(1)); });
    }
  }
};

template <class V>
struct Activated {
  V value, slope;
};

// A leaky ReLU, which a slope of 0 makes a ReLU and one of 1 no activation. Below 0 it is SiLU.
// Except for SiLU, the output gives the same slope as the input does.
template <class A>
struct Activation {
  A slope = 1;

  GD_FN bool is_silu() const { return slope < 0; }

  template <class V>
  GD_FN Activated<V> operator()(V x) const {
    if (is_silu()) {
      const V gate = 1 / (1 + bounded_exponential(-x)), value = x * gate;
      return {value, gate + value * (1 - gate)};
    }
    return {at_least(x, slope == 0 ? V{} : x * slope),
            choose(x <= 0, splat<V>(slope), splat<V>(1))};
  }
};

// `in` and `out` may be the same.
template <class T, bool kDrop>
struct BiasActivation {
  Matrix<const T> in;
  const T* bias;
  Activation<Acc<T>> activation;
  Dropout<Acc<T>> dropout;
  Matrix<T> out;
  int64_t width;

  auto packing() const {
    if constexpr (kDrop)
      return Packing<1>{};  // drawing the noise takes longer than any load
    else
      return packs_of<T>(in, bias, out);
  }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    dropout.template each<kDrop>(row, width, [&](auto at, auto factor) GD_LAMBDA {
      at.store(out[row.index], activation(at.load(in[row.index]) + at.load(bias)).value * factor);
    });
  }
};

// Multiplies by the dropout factors of a key, which are the same that BiasActivation draws.
template <class T>
struct ReplayDropout {
  Matrix<const T> in;
  Dropout<Acc<T>> dropout;
  Matrix<T> out;
  int64_t width;

  GD_FN bool active() const { return dropout.chance > 0; }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    dropout.template each<true>(row, width, [&](auto at, auto factor) GD_LAMBDA {
      at.store(out[row.index], at.load(in[row.index]) * factor);
    });
  }
};

// A launch row of the backward pass stands for this many rows, whose columns it sums.
constexpr int64_t kRowsPerSum = 16;

// For SiLU, `saved` is the input. Otherwise it is the output, whose sign gives the slope; after a
// ReLU that also tells what was dropped, so no mask is stored or drawn again.
// `grad` and `grad_in` may be the same.
template <class T>
struct BiasActivationBackward {
  Matrix<const T> grad, saved;
  const T* bias;
  Activation<Acc<T>> activation;
  Acc<T> factor;
  Matrix<T> grad_in;           // null unless wanted
  Matrix<Acc<T>> column_sums;  // null unless wanted
  int64_t rows, width;

  auto packing() const { return packs_of<T>(grad, saved, bias, grad_in, column_sums); }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t begin = row.index * kRowsPerSum, end = lesser(rows, begin + kRowsPerSum);
    row.each(width, [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      const V offset = activation.is_silu() ? at.load(bias) : V{};
      V total{};
      // A store might change what later rows read, so several rows are read before any is stored.
      constexpr int kAhead = 4;
      for (int64_t first = begin; first < end; first += kAhead) {
        V xs[kAhead], grads[kAhead];
        GD_UNROLL(4)
        for (int k = 0; k < kAhead; ++k) {
          const int64_t i = lesser(first + k, end - 1);
          xs[k] = at.load(saved[i]), grads[k] = at.load(grad[i]);
        }
        GD_UNROLL(4)
        for (int k = 0; k < kAhead; ++k) {
          if (first + k >= end) break;
          const V result = grads[k] * (activation(xs[k] + offset).slope * factor);
          if (grad_in) at.store(grad_in[first + k], result);
          total += result;
        }
      }
      if (column_sums) at.store(column_sums[row.index], total);
    });
  }
};

template <class A, class Sum>
struct SumColumns {
  Matrix<const A> in;
  Matrix<Sum> out;
  int64_t rows, rows_per_sum, width;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t begin = row.index * rows_per_sum, end = lesser(rows, begin + rows_per_sum);
    row.each(width, [&](auto at) GD_LAMBDA {
      typename decltype(at)::Value total{};
      for (int64_t i = begin; i < end; ++i) total += at.load(in[i]);
      at.store(out[row.index], total);
    });
  }
};

// A launch row sums one column. It needs an `at` of one column, as CUDA's is.
template <class A, class Sum>
struct SumColumn {
  Matrix<const A> in;
  Sum* out;
  int64_t rows;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const A total = row.sum(rows, [&](auto at) GD_LAMBDA { return in[at.column][row.index]; });
    if (row.leads()) out[row.index] = Sum(total);
  }
};

}  // namespace groupdis
