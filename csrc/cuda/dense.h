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

// This many threads share the terms of each sum. In packs, that is a cache line of a weight's row.
constexpr int kSumTeam = 8, kSumTeams = kMostThreads / kSumTeam;

// A block calls finish(at, the sum of term(at, k) over k below `depth`) for columns [0, width).
template <class A, int kPack, class Term, class Finish>
__device__ __forceinline__ void sum_down(int64_t depth, int64_t width, Packing<kPack> packing,
                                         const Term& term, const Finish& finish) {
  const int member = threadIdx.x % kSumTeam, team = threadIdx.x / kSumTeam;
  CudaRow<A, kPack>{0, team, kSumTeams, 1, packing.aligned}.each(width, [&](auto at) {
    using V = typename decltype(at)::Value;
    V sum{};
    GD_UNROLL(4)
    for (int64_t k = member; k < depth; k += kSumTeam) sum += term(at, k);
    sum = warp_merge(sum, kSumTeam, [](V a, V b) { return a + b; });
    if (member == 0) finish(at, sum);
  });
}

template <class T>
struct LayerStage {
  DenseLayer<T> layer;
  PackingOf<T> packing;
};

template <class T>
struct LayerForward : LayerStage<T> {
  template <class Row>
  __device__ __forceinline__ void operator()(const Row& row) const {
    using A = Acc<T>;
    const DenseLayer<T> layer = this->layer;
    const CudaRow<A, PackingOf<T>::kColumns> terms{0, row.first % kSumTeam, kSumTeam, kSumTeam,
                                                   this->packing.aligned};
    for (int64_t output = row.first / kSumTeam; output < layer.outputs; output += kSumTeams) {
      const A sum = terms.sum(layer.inputs, [&](auto at) {
        return at.load(layer.in[row.index]) * at.load(layer.weight[output]);
      });
      if (terms.leads()) layer.finish(row.index, 0, Lane<A>{output}, sum);
    }
  }
};

template <class T>
struct LayerBackward : LayerStage<T> {
  template <class Row>
  __device__ __forceinline__ void operator()(const Row& row) const {
    using A = Acc<T>;
    const DenseLayer<T> layer = this->layer;
    sum_down<A>(
        layer.outputs, layer.inputs, this->packing,
        [&](auto at, int64_t k) { return A(layer.grad[row.index][k]) * at.load(layer.weight[k]); },
        [&](auto at, auto sum) { layer.finish_backward(row.index, 0, at, sum); });
  }
};

// Launch row j makes the gradients of the layer's output j.
template <class T>
struct LayerGradients : LayerStage<T> {
  int64_t rows;

  template <class Row>
  __device__ __forceinline__ void operator()(const Row& row) const {
    using A = Acc<T>;
    const DenseLayer<T> layer = this->layer;
    const auto grad = [&](auto, int64_t n) { return A(layer.grad[n][row.index]); };
    sum_down<A>(
        rows, layer.inputs, this->packing,
        [&](auto at, int64_t n) { return grad(at, n) * at.load(layer.in[n]); },
        [&](auto at, auto sum) { at.store(layer.grad_weight[row.index], sum); });
    sum_down<A>(rows, 1, Packing<1>{}, grad,
                [&](auto at, A sum) { at.store(layer.grad_bias + row.index, sum); });
  }
};

template <class T>
using DenseKernels = Kernels<LayerForward<T>, LayerBackward<T>, LayerGradients<T>>;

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
  call.flush();  // each block of these reads all rows
  for (const DenseLayer<T>& layer : layers) {
    const auto packing = packs_of<T>(layer.in, layer.grad_weight);
    call.by_blocks(layer.outputs, LayerGradients<T>{{layer, packing}, rows});
  }
}

}  // namespace groupdis
