#pragma once

#include <cmath>

#include "math/adam.h"
#include "ops/losses.h"

namespace groupdis {

// `masters` is empty unless the weights are of low precision. A weight, its gradient and its state
// must share one layout. `steps` holds each weight's count of updates, with this one.
inline void adam_(const std::vector<Tensor>& weights, const std::vector<Tensor>& grads,
                  const std::vector<Tensor>& masters, const std::vector<Tensor>& means,
                  const std::vector<Tensor>& squares, const Tensor& rate,
                  const std::vector<Tensor>& steps, double beta1, double beta2, double epsilon,
                  double weight_decay) {
  const size_t count = weights.size();
  if (count == 0) return;
  const std::vector<Tensor>& exact = masters.empty() ? weights : masters;
  STD_TORCH_CHECK(grads.size() == count && exact.size() == count && means.size() == count &&
                      squares.size() == count && steps.size() == count,
                  "groupdis: lists of unequal length");
  Call call(weights[0]);
  with_float_type(weights[0], [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    Adam<T> kernel{{},
                   0,
                   call.flat<float>(rate, 1),
                   A(1 - beta1),
                   A(1 - beta2),
                   A(std::log(beta1)),
                   A(std::log(beta2)),
                   A(epsilon),
                   A(weight_decay)};
    int64_t rows = 0;
    for (size_t i = 0; i < count; ++i) {
      const int64_t size = weights[i].numel();
      const auto alike = [&](const Tensor& other) -> const Tensor& {
        STD_TORCH_CHECK(other.sizes().equals(weights[i].sizes()) && same_layout(weights[i], other),
                        "groupdis: a weight, its gradient and its state differ in shape or layout");
        return other;
      };
      kernel.tensors[kernel.count++] = {call.dense<T>(weights[i], size),
                                        call.dense<const T>(alike(grads[i]), size),
                                        call.dense<A>(alike(exact[i]), size),
                                        call.dense<A>(alike(means[i]), size),
                                        call.dense<A>(alike(squares[i]), size),
                                        call.flat<float>(steps[i], 1),
                                        size,
                                        rows};
      rows += ceil_div(size, kFlatRow);
      if (kernel.count == kernel.kMaxTensors || i + 1 == count) {
        call.map<A>(rows, kFlatRow, 8, kernel);
        kernel.count = rows = 0;
      }
    }
  });
}
GD_OP(adam_,
      "(Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] masters, Tensor(c!)[] means,"
      " Tensor(d!)[] squares, Tensor rate, Tensor[] steps, float beta1, float beta2, float epsilon,"
      " float weight_decay) -> ()");

}  // namespace groupdis
