// AdamW over many tensors in one launch. It also writes the low-precision weights that the next
// forward pass reads, so nothing is cast per step.
#pragma once

#include <algorithm>

#include "math/functions.h"

namespace groupdis {

template <class T>
struct AdamTensor {
  T* weight;
  const T* grad;
  Acc<T>* master;  // the same memory as `weight` unless that is of low precision
  Acc<T>*mean, *square;
  const float* step;
  int64_t count;
  int64_t first_row;  // of the launch
};

template <class T>
struct Adam {
  using A = Acc<T>;
  // The table travels as a kernel argument, of which CUDA allows 4 KB.
  static constexpr int kMaxTensors = 56;
  AdamTensor<T> tensors[kMaxTensors];
  int count;
  const float* rate;  // on the device, as the steps are, so that it changes under graph replay
  A one_minus_beta1, one_minus_beta2, log_beta1, log_beta2, epsilon, weight_decay;

  auto packing() const {
    return PackingOf<T>{std::all_of(tensors, tensors + count, [](const AdamTensor<T>& t) {
      return packs_of<T>(t.weight, t.grad, t.master, t.mean, t.square).aligned;
    })};
  }

  // 1 - exp(x) for x <= 0, accurate near zero too.
  template <class V>
  static GD_FN V one_minus_exp(V x) {
    return choose(x > A(-0.3), -x * series<InverseFactorials, 1, 1, Format<A>::kExpTerms>(x),
                  1 - exponential(x));
  }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    int own = 0;
    while (own + 1 < count && tensors[own + 1].first_row <= row.index) ++own;
    const AdamTensor<T> t = tensors[own];
    const auto steps = splat<typename Row::Value>(*t.step);
    const auto pace = A(*rate) / one_minus_exp(log_beta1 * steps);
    const auto unbias = 1 / square_root(one_minus_exp(log_beta2 * steps));
    const A shrink = 1 - *rate * weight_decay;
    const int64_t start = (row.index - t.first_row) * kFlatRow;
    row.each(flat_width(t.count, row.index - t.first_row), [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      const V grad = at.load(t.grad + start);
      V mean = at.load(t.mean + start), square = at.load(t.square + start);
      mean += one_minus_beta1 * (grad - mean);
      square += one_minus_beta2 * (grad * grad - square);
      // The moments of a dead unit would decay into subnormal numbers, which CPUs handle slowly.
      const A tiny = std::is_same_v<A, float> ? 1e-30 : 1e-290;
      mean = choose(magnitude(mean) < tiny, V{}, mean);
      square = choose(square < tiny, V{}, square);
      const V weight = at.load(t.master + start) * shrink -
                       pace * mean / (square_root(square) * unbias + epsilon);
      at.store(t.mean + start, mean);
      at.store(t.square + start, square);
      at.store(t.master + start, weight);
      if constexpr (!std::is_same_v<T, A>) at.store(t.weight + start, weight);
    });
  }
};

}  // namespace groupdis
