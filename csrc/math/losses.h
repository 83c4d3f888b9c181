// Losses that write their gradient in the pass that sums them.
#pragma once

#include "math/functions.h"

namespace groupdis {

template <class V>
struct LossTerm {
  V loss, slope;
};

template <class V>
GD_FN LossTerm<V> softplus(V x) {
  const V tail = decay(x);
  return {at_least(x, V{}) + log_one_plus(tail), choose(x > 0, splat<V>(1), tail) / (1 + tail)};
}

// softplus(x) - x * target. Split at zero so that no two large numbers are subtracted.
template <class V>
GD_FN LossTerm<V> bernoulli(V x, V target) {
  const V tail = decay(x);
  const V unlikely = tail / (1 + tail);  // sigmoid(-|x|)
  const auto positive = x > 0;
  const V miss = choose(positive, 1 - target, -target);
  return {x * miss + log_one_plus(tail), miss + choose(positive, -unlikely, unlikely)};
}

template <class V>
GD_FN LossTerm<V> unit_gaussian(V x, V target) {
  const V error = x - target;
  return {error * error * Element<V>(0.5), error};
}

// One mean of a loss over a flat tensor.
template <class T>
struct Logits {
  const T* values;
  T* grad;  // null unless wanted
  int64_t count;
  Acc<T> weight;           // of each element in the loss
  const Acc<T>* upstream;  // a further factor for the gradient, or null

  // The weighted sum of term(at, x, first element of the row).
  template <class Row, class Term>
  GD_FN Acc<T> sum(const Row& row, const Term& term) const {
    const int64_t start = lesser(row.index * kFlatRow, count);
    const Acc<T> scale = upstream ? weight * *upstream : weight;
    return weight * row.sum(flat_width(count, row.index), [&](auto at) GD_LAMBDA {
      const auto result = term(at, at.load(values + start), start);
      if (grad) at.store(grad + start, result.slope * scale);
      return result.loss;
    });
  }
};

template <class T, class Target, bool kGaussian>
struct ReconstructionLoss {
  Logits<T> logits;
  const Target* target;
  Acc<T>* partial;

  auto packing() const { return packs_of<T>(logits.values, logits.grad, target); }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const auto total = logits.sum(row, [&](auto at, auto x, int64_t start) GD_LAMBDA {
      const auto wanted = at.load(target + start);
      return kGaussian ? unit_gaussian(x, wanted) : bernoulli(x, wanted);
    });
    if (row.leads()) partial[row.index] = total;
  }
};

// Cross-entropy of logits labelled real plus that of logits labelled fake.
template <class T>
struct AdversarialLoss {
  Logits<T> real, fake;
  Acc<T>* partial;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    Acc<T> total = 0;
    for (int label = 0; label < 2; ++label) {
      const Logits<T> side = label ? real : fake;
      total += side.sum(row, [&](auto, auto x, int64_t) GD_LAMBDA {
        const Acc<T> sign = label ? -1 : 1;
        auto term = softplus(x * sign);
        term.slope = term.slope * sign;
        return term;
      });
    }
    if (row.leads()) partial[row.index] = total;
  }
};

// Multiplies by a factor that is known only on the device, unless that is 1.
template <class T>
struct Scale {
  T* values;
  int64_t count;
  const Acc<T>* factor;

  auto packing() const { return packs_of<T>(values); }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const Acc<T> by = *factor;
    if (by == 1) return;
    T* start = values + row.index * kFlatRow;
    row.each(flat_width(count, row.index),
             [&](auto at) GD_LAMBDA { at.store(start, at.load(start) * by); });
  }
};

// Launch row i writes the sum of terms[i], over `divisor`, to out[i].
template <class A>
struct Means {
  Matrix<A> terms;
  int64_t count, divisor;
  A* out[3];

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const A total = row.sum(count, [&](auto at) GD_LAMBDA { return at.load(terms[row.index]); });
    A* own = row.index == 0 ? out[0] : row.index == 1 ? out[1] : out[2];
    if (row.leads()) *own = total / greater(divisor, 1);
  }
};

template <class A>
struct SumFlatRows {
  const A* values;
  int64_t count;
  A* partial;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const A total = row.sum(flat_width(count, row.index), [&](auto at) GD_LAMBDA {
      return at.load(values + row.index * kFlatRow);
    });
    if (row.leads()) partial[row.index] = total;
  }
};

}  // namespace groupdis
