// Small stacks of dense layers on CUDA, where their cost is that of their launches. A block takes
// one row through all layers. Large layers are left to cuBLAS.
#pragma once

#include <vector>

#include "cuda/launch.h"
#include "math/dense.h"
// The next header is written against the Launcher above.
#include "ops/tensors.h"

namespace groupdis {

template <class Body>
auto with_product_type(const Tensor& tensor, const Body& body) {
  return with_float_type(tensor, body);
}

// The layers travel as a kernel argument, so a deeper stack takes several launches.
template <class T>
struct LayerTable {
  static constexpr int kMost = 4;
  DenseLayer<T> layers[kMost];
  ReplayDropout<T> dropouts[kMost];
  int count;
};

// Each layer reads what all threads of the block wrote for the one before.
template <class T, bool kBackward>
struct ThroughLayers : LayerTable<T> {
  template <class Row>
  __device__ void operator()(const Row& row) const {
    using A = Acc<T>;
    GD_UNROLL(4)  // constant indices keep the table out of local memory
    for (int i = 0; i < this->kMost; ++i) {
      if (i >= this->count) break;
      const DenseLayer<T>& layer = this->layers[i];
      row.each(kBackward ? layer.inputs : layer.outputs, [&](Lane<A> at) {
        const T* x = (kBackward ? layer.grad : layer.in)[row.index];
        const A sum = sum_rows(at, kBackward ? layer.outputs : layer.inputs, [&](int64_t k) {
          return A(x[k]) * A(kBackward ? layer.weight[k][at.column] : layer.weight[at.column][k]);
        });
        kBackward ? layer.finish_backward(row.index, 0, at, sum)
                  : layer.finish(row.index, 0, at, sum);
      });
      __syncthreads();
      if (this->dropouts[i].active()) {
        this->dropouts[i](row);
        __syncthreads();
      }
    }
  }
};

// Launch row j makes the gradients of each layer's output j.
template <class T>
struct LayerGradients : LayerTable<T> {
  int64_t rows;

  template <class Row>
  __device__ void operator()(const Row& row) const {
    using A = Acc<T>;
    GD_UNROLL(4)
    for (int i = 0; i < this->kMost; ++i) {
      const DenseLayer<T>& layer = this->layers[i];
      if (i >= this->count || row.index >= layer.outputs) continue;
      row.each(layer.inputs, [&](Lane<A> at) {
        const auto term = [&](int64_t n) {
          return A(layer.grad[n][row.index]) * at.load(layer.in[n]);
        };
        at.store(layer.grad_weight[row.index], sum_rows(at, rows, term));
      });
      if (row.leads()) layer.sum_bias_gradient(Lane<A>{row.index}, rows);
    }
  }
};

// Launches `kernel` on `count` layers. entry(i) gives a layer and the dropout that follows it.
template <class T, class Kernel, class Entry>
void launch_layers(Call& call, Kernel kernel, size_t count, int64_t launch_rows,
                   const Entry& entry) {
  constexpr int kTeam = 4 * kWarp;  // more than a warp, so that it is a whole block
  for (size_t i = 0; i < count; ++i) {
    std::tie(kernel.layers[kernel.count], kernel.dropouts[kernel.count]) = entry(i);
    if (++kernel.count < kernel.kMost && i + 1 < count) continue;
    call.reduce<Acc<T>>(launch_rows, kTeam, 1, kernel);
    kernel.count = 0;
  }
}

template <class T>
void dense_forward(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  launch_layers<T>(call, ThroughLayers<T, false>{}, layers.size(), rows, [&](size_t i) {
    return std::pair{layers[i], layers[i].dropping(layers[i].out)};
  });
}

template <class T>
void dense_backward(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  const size_t count = layers.size() - !layers[0].grad_in;
  launch_layers<T>(call, ThroughLayers<T, true>{}, count, rows, [&](size_t from_end) {
    const size_t i = layers.size() - 1 - from_end;
    return std::pair{layers[i],
                     i > 0 ? layers[i - 1].dropping(layers[i].grad_in) : ReplayDropout<T>{}};
  });
}

template <class T>
void dense_gradients(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  int64_t widest = 0;
  for (const DenseLayer<T>& layer : layers) widest = greater(widest, layer.outputs);
  launch_layers<T>(call, LayerGradients<T>{{}, rows}, layers.size(), widest,
                   [&](size_t i) { return std::pair{layers[i], ReplayDropout<T>{}}; });
}

}  // namespace groupdis
