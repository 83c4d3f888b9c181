// Stacks of dense layers on the CPU.
#pragma once

#include "cpu/product.h"
#include "math/dense.h"
#include "ops/tensors.h"

namespace groupdis {

template <class T>
struct FinishForward {
  DenseLayer<T> layer;

  template <class At, class V>
  GD_FN void operator()(int64_t row, int64_t column, At at, V sums) const {
    layer.finish(row, column, at, sums);
  }
};

template <class T>
struct FinishBackward {
  DenseLayer<T> layer;

  template <class At, class V>
  GD_FN void operator()(int64_t row, int64_t column, At at, V sums) const {
    layer.finish_backward(row, column, at, sums);
  }
};

// One product of a stack, what finishes its sums, and the dropout that follows.
template <class T, class Finish>
struct Link {
  Product<T> product;
  Finish finish;
  ReplayDropout<T> dropout;
};

// If the weights fit in a core's cache and there are rows enough, each thread takes its own rows
// through all links. Otherwise the threads share the columns of one link after another.
template <class T, class Finish>
void run_chain(Call& call, const std::vector<Link<T, Finish>>& links, int64_t rows) {
  using A = Acc<T>;
  constexpr int64_t kRun = 4 * kWholeTiles, kCacheBytes = 1 << 19;
  int64_t weights = 0, work = 0;
  for (const auto& link : links) {
    weights += link.product.columns * link.product.depth, work += link.product.work();
  }
  if (rows >= 2 * kRun && weights * int64_t{sizeof(T)} <= kCacheBytes) {
    const int64_t runs = ceil_div(rows, kRun);
    return share(runs, threads_for(runs, work), [&](int64_t run, int64_t) {
      const Range range{run * kRun, lesser(rows, (run + 1) * kRun)};
      for (const auto& [product, finish, dropout] : links) {
        for (int64_t strip = 0; strip < product.strips(); ++strip) {
          product.run(range, strip, finish);
        }
        if (dropout.active()) Launcher::run<A>(dropout, range.begin, range.end);
      }
    });
  }
  for (const auto& [product, finish, dropout] : links) {
    share_product(product.skipping_zeros(call), finish);
    if (dropout.active()) call.map<A>(rows, quarter_of(dropout.width), 64, dropout);
  }
}

template <class T>
void dense_forward(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  std::vector<Link<T, FinishForward<T>>> links;
  for (const DenseLayer<T>& layer : layers) {
    links.push_back({{layer.in, false, layer.weight, true, rows, layer.outputs, layer.inputs},
                     {layer},
                     layer.dropping(layer.out)});
  }
  run_chain(call, links, rows);
}

// Writes each layer's `grad_in` from its `grad`, last layer first.
template <class T>
void dense_backward(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  std::vector<Link<T, FinishBackward<T>>> links;
  for (size_t i = layers.size(); i-- > 0 && layers[i].grad_in;) {
    const DenseLayer<T>& layer = layers[i];
    links.push_back({{layer.grad, false, layer.weight, false, rows, layer.inputs, layer.outputs},
                     {layer},
                     i > 0 ? layers[i - 1].dropping(layer.grad_in) : ReplayDropout<T>{}});
  }
  run_chain(call, links, rows);
}

// Writes the gradients of all weights and biases, as one job for the threads.
template <class T>
void dense_gradients(Call& call, const std::vector<DenseLayer<T>>& layers, int64_t rows) {
  std::vector<Product<T>> products;
  std::vector<int64_t> starts{0};  // each layer's first task, which is its bias
  int64_t work = 0;
  for (const DenseLayer<T>& layer : layers) {
    Matrix<const T> words = layer.grad;
    if constexpr (kPerWord<T> == 2) {
      const Matrix<T> pairs = call.scratch<T>(ceil_div(rows, 2), 2 * layer.outputs);
      share_range(ceil_div(rows, 2), rows * layer.outputs / 4, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const T* second = 2 * i + 1 < rows ? layer.grad[2 * i + 1] : nullptr;
          pair_up(layer.grad[2 * i], second, layer.outputs, pairs[i]);
        }
      });
      words = pairs;
    }
    const Product<T> product{words, true, layer.in, false, layer.outputs, layer.inputs, rows};
    products.push_back(product.skipping_zeros(call));
    starts.push_back(starts.back() + 1 + products.back().blocks());
    work += products.back().work();
  }
  share(starts.back(), threads_for(starts.back(), work), [&](int64_t task, int64_t) {
    const size_t i = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    const DenseLayer<T>& layer = layers[i];
    if (task > starts[i]) {
      return products[i].run_block(task - starts[i] - 1, StoreSums<T>{layer.grad_weight});
    }
    CpuRow<Acc<T>>{}.each(layer.outputs,
                          [&](auto at) GD_LAMBDA { layer.sum_bias_gradient(at, rows); });
  });
}

}  // namespace groupdis
