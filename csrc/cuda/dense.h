// Small stacks of dense layers on CUDA, where their cost is that of their launches. A block takes
// one row through all layers. Large layers are left to cuBLAS.
#pragma once

#include <vector>

#include "cuda/gradients.h"
#include "math/dense.h"

namespace groupdis {

template <class Body>
auto with_product_type(const Tensor& tensor, const Body& body) {
  return with_float_type(tensor, body);
}

constexpr int kSumTeams = kMostThreads / kSumTeam;

template <class T>
struct LayerStage {
  DenseLayer<T> layer;
  PackingOf<T> packing;
};

// A team makes as many outputs at a time as it has members, so that their loads overlap.
template <class T>
struct LayerForward : LayerStage<T> {
  template <class Row>
  __device__ __forceinline__ void operator()(const Row& row) const {
    using A = Acc<T>;
    const DenseLayer<T> layer = this->layer;
    const int member = row.first % kSumTeam;
    const CudaRow<A, PackingOf<T>::kColumns> terms{0, member, kSumTeam, kSumTeam,
                                                   this->packing.aligned};
    for (int64_t first = row.first - member; first < layer.outputs; first += kMostThreads) {
      A sums[kSumTeam] = {};
      terms.each(layer.inputs, [&](auto at) {
        const auto x = at.load(layer.in[row.index]);
        GD_UNROLL(8)
        for (int i = 0; i < kSumTeam; ++i) {
          const T* weights = layer.weight[lesser(first + i, layer.outputs - 1)];
          sums[i] += folded(x * at.load(weights), [](A a, A b) { return a + b; });
        }
      });
      deal_sums<kSumTeam>(sums, team_mask(kSumTeam));
      if (first + member < layer.outputs) {
        layer.finish(row.index, 0, Lane<A>{first + member}, sums[0]);
      }
    }
  }
};

template <class T>
struct LayerBackward : LayerStage<T> {
  template <class Row>
  __device__ __forceinline__ void operator()(const Row& row) const {
    using A = Acc<T>;
    const DenseLayer<T> layer = this->layer;
    const int member = row.first % kSumTeam;
    const CudaRow<A, PackingOf<T>::kColumns> columns{0, row.first / kSumTeam, kSumTeams, 1,
                                                     this->packing.aligned};
    columns.each(layer.inputs, [&](auto at) {
      using V = typename decltype(at)::Value;
      V sum{};
      GD_UNROLL(8)
      for (int32_t k = member; k < int32_t(layer.outputs); k += kSumTeam) {
        sum += A(layer.grad[row.index][k]) * at.load(layer.weight[k]);
      }
      sum = warp_merge(sum, kSumTeam, [](V a, V b) { return a + b; });
      if (member == 0) layer.finish_backward(row.index, 0, at, sum);
    });
  }
};

template <class T>
using DenseKernels = Kernels<LayerForward<T>, LayerBackward<T>>;

template <class T>
void drop(Call& call, const DenseLayer<T>& layer, Matrix<T> values, int64_t rows) {
  if (const ReplayDropout<T> dropout = layer.dropping(values); dropout.active()) {
    call.by_blocks(rows, dropout);
  }
}

template <class T>
void dense_forward(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  for (const DenseLayer<T>& layer : layers) {
    call.by_blocks(rows, LayerForward<T>{{layer, packs_of<T>(layer.in, layer.weight)}});
    drop(call, layer, layer.out, rows);
  }
}

template <class T>
void dense_backward(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  for (size_t i = layers.size(); i-- > 0 && layers[i].grad_in;) {
    const DenseLayer<T>& layer = layers[i];
    const auto packing = packs_of<T>(layer.weight, layer.earlier_saved, layer.grad_in);
    call.by_blocks(rows, LayerBackward<T>{{layer, packing}});
    if (i > 0) drop(call, layers[i - 1], layer.grad_in, rows);
  }
}

template <class T>
void dense_gradients(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  GradientStack<T> gradients(call, rows);
  for (const DenseLayer<T>& layer : layers) {
    gradients.add({planes_of(layer.grad, layer.outputs), planes_of(layer.in, layer.inputs), false,
                   0, layer.grad_weight.data, layer.grad_bias});
  }
  gradients.launch();
}

}  // namespace groupdis
