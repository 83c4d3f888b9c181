// A stack of dense layers in one call. The back end's dense.h must be included first.
//
// `parameters` holds a weight and a bias for each layer, and `settings` its slope and its dropout.
// Each layer that has dropout takes the next of `keys`.
// Next to 16-bit weights, `x` and the gradient may be float32, as the result is with `wide`.
// The tape holds what the backward pass needs: each inner layer's output, and the input of each
// activation whose derivative that output does not give.
#pragma once

#include "math/dense.h"
#include "ops/tensors.h"

namespace groupdis {

template <class T>
struct DenseStack {
  using A = Acc<T>;
  Call& call;
  int64_t rows;
  std::vector<DenseLayer<T>> layers;
  int64_t tape_width = 0;

  DenseStack(Call& call, const Tensor& x, const std::vector<Tensor>& parameters,
             const std::vector<double>& settings, const std::vector<Tensor>& keys)
      : call(call), rows(matrix_shape(x).first), layers(parameters.size() / 2) {
    STD_TORCH_CHECK(parameters.size() == 2 * layers.size() && settings.size() == parameters.size(),
                    "groupdis: lists of unequal length");
    call.join_by_row<A, DenseKernels<T>, ReplayDropout<T>, Convert<T, T, T>, Convert<A, T, T>,
                     Convert<T, A, T>>();
    int64_t width = x.size(1), dropping = 0;
    for (size_t i = 0; i < layers.size(); ++i) {
      DenseLayer<T>& layer = layers[i];
      layer.inputs = width;
      layer.outputs = width = matrix_shape(parameters[2 * i]).first;
      STD_TORCH_CHECK(layer.inputs > 0 && width > 0, "groupdis: an empty layer");
      layer.weight = call.input<T>(parameters[2 * i], width, layer.inputs);
      layer.bias = call.flat<T>(parameters[2 * i + 1], width);
      layer.activation = {A(settings[2 * i])};
      layer.dropout.chance = settings[2 * i + 1];
      if (layer.dropout.chance > 0) layer.dropout.key = call.flat<int64_t>(keys.at(dropping++), 1);
      tape_width += width * (!is_last(i) + keeps_input(i));
    }
  }

  bool is_last(size_t i) const { return i + 1 == layers.size(); }

  // The last output belongs to the caller, who may change it.
  bool keeps_input(size_t i) const {
    return is_last(i) ? layers[i].activation.slope != 1 : layers[i].activation.is_silu();
  }

  void lay_out(T* tape) {
    for (size_t i = 0; i < layers.size(); ++i) {
      DenseLayer<T>& layer = layers[i];
      const auto take = [&] {
        return Matrix<T>{std::exchange(tape, tape + rows * layer.outputs), layer.outputs};
      };
      if (keeps_input(i)) layer.before = take();
      if (is_last(i)) return;
      DenseLayer<T>& next = layers[i + 1];
      next.in = layer.out = take();
      next.earlier = layer.activation;
      next.earlier_saved = layer.before ? layer.before : layer.out;
    }
  }

  // Without a tape, the inner layers write to two buffers in turn. Each buffer has one stride, so a
  // row never overlaps another that is still at an earlier layer.
  void take_turns() {
    const size_t inner = layers.size() - 1;
    for (size_t first = 0; first < 2 && first < inner; ++first) {
      int64_t width = 0;
      for (size_t i = first; i < inner; i += 2) width = greater(width, layers[i].outputs);
      const Matrix<T> buffer = call.scratch<T>(rows, width);
      for (size_t i = first; i < inner; i += 2) layers[i + 1].in = layers[i].out = buffer;
    }
  }

  // A matrix of type T, or a wider one, as one of type T.
  Matrix<const T> read(const Tensor& tensor, int64_t width) const {
    return holds<T>(tensor) ? call.input<T>(tensor, rows, width) : copy(tensor, width, {}, {});
  }

  Matrix<T> copy(const Tensor& tensor, int64_t width, Matrix<const T> saved,
                 Activation<A> activation) const {
    const Matrix<T> out = call.scratch<T>(rows, width);
    with_flag(holds<T>(tensor), [&](auto alike) {
      using From = std::conditional_t<decltype(alike)::value, T, A>;
      const Matrix<const From> in = call.input<From>(tensor, rows, width);
      call.map<A>(rows, width, saved ? 4 : 1,
                  Convert<From, T, T>{in, out, width, saved, activation});
    });
    return out;
  }

  // Appends to `results` a new matrix, of type T unless `wide`, that fill(matrix of type T) has
  // written. With `twice`, a wide copy follows.
  template <class Fill>
  void add_result(std::vector<Tensor>& results, int64_t width, bool wide, bool twice,
                  const Fill& fill) const {
    const bool widens = wide && !std::is_same_v<T, A>;
    const Matrix<T> made =
        widens ? call.scratch<T>(rows, width) : new_matrix<T>(call, results, rows, width);
    if (rows > 0) fill(made);
    for (int i = 0; i < widens + twice; ++i) {
      const Matrix<A> out = new_matrix<A>(call, results, rows, width);
      call.map<A>(rows, width, 1, Convert<T, A, T>{made, out, width, {}, {}});
    }
  }

  // Starts a backward pass from the gradient of the result.
  void receive(const Tensor& grad) {
    DenseLayer<T>& last = layers.back();
    if (!last.before && last.dropout.chance == 0) {
      last.grad = read(grad, last.outputs);
      return;
    }
    const Matrix<T> scaled = copy(grad, last.outputs, last.before, last.activation);
    if (last.dropout.chance > 0) {
      call.map<A>(rows, quarter_of(last.outputs), 64, last.dropping(scaled));
    }
    last.grad = scaled;
  }
};

// Returns the tape if `taped`, and the result, which comes `twice` for the two sides of a contest.
inline std::vector<Tensor> dense_layers(const Tensor& x, const std::vector<Tensor>& parameters,
                                        const std::vector<double>& settings,
                                        const std::vector<Tensor>& keys, bool wide, bool twice,
                                        bool taped) {
  Call call(x);
  return with_product_type(parameters.at(0), [&](auto type) {
    using T = decltype(type);
    DenseStack<T> stack(call, x, parameters, settings, keys);
    std::vector<Tensor> results;
    if (taped) {
      results.push_back(call.empty<T>({stack.rows * stack.tape_width}, {1}));
      stack.lay_out(static_cast<T*>(results[0].data_ptr()));
    } else {
      stack.take_turns();
    }
    stack.layers[0].in = stack.read(x, stack.layers[0].inputs);
    stack.add_result(results, stack.layers.back().outputs, wide, twice, [&](Matrix<T> matrix) {
      stack.layers.back().out = matrix;
      dense_forward(call, stack.layers, stack.rows);
    });
    return results;
  });
}
GD_OP(dense_layers,
      "(Tensor x, Tensor[] parameters, float[] settings, Tensor[] keys, bool wide, bool twice,"
      " bool taped) -> Tensor[]");

// Returns the gradient of x if wanted, and then those of the parameters if wanted. In a contest,
// the first follows from `rival` instead of `grad`.
inline std::vector<Tensor> dense_layers_backward(const Tensor& grad, const MaybeTensor& rival,
                                                 const Tensor& x, const Tensor& tape,
                                                 const std::vector<Tensor>& parameters,
                                                 const std::vector<double>& settings,
                                                 const std::vector<Tensor>& keys, bool for_x,
                                                 bool for_parameters) {
  Call call(x);
  return with_product_type(parameters.at(0), [&](auto type) {
    using T = decltype(type);
    DenseStack<T> stack(call, x, parameters, settings, keys);
    const int64_t rows = stack.rows;
    auto& layers = stack.layers;
    stack.lay_out(const_cast<T*>(call.dense<const T>(tape, rows * stack.tape_width)));
    for (size_t i = 1; i < layers.size(); ++i) {
      layers[i - 1].grad = layers[i].grad_in = call.scratch<T>(rows, layers[i].inputs);
    }
    std::vector<Tensor> results;
    if (for_x) {
      stack.receive(rival ? *rival : grad);
      stack.add_result(results, layers[0].inputs, !holds<T>(x), false, [&](Matrix<T> matrix) {
        layers[0].grad_in = matrix;
        dense_backward(call, layers, rows);
      });
    }
    if (!for_parameters) return results;
    if (rival || !for_x) {
      stack.receive(grad);
      layers[0].grad_in = {};
      if (rows > 0) dense_backward(call, layers, rows);
    }
    layers[0].in = stack.read(x, layers[0].inputs);
    for (DenseLayer<T>& layer : layers) {
      const Output<T> weight(call, layer.outputs, layer.inputs);
      Tensor both[] = {weight.tensor, call.empty<T>({layer.outputs}, {1})};
      layer.grad_weight = weight, layer.grad_bias = static_cast<T*>(both[1].data_ptr());
      for (Tensor& tensor : both) results.push_back(rows ? tensor : torch::stable::zero_(tensor));
    }
    if (rows > 0) dense_gradients(call, layers, rows);
    return results;
  });
}
GD_OP(dense_layers_backward,
      "(Tensor grad, Tensor? rival, Tensor x, Tensor tape, Tensor[] parameters, float[] settings,"
      " Tensor[] keys, bool for_x, bool for_parameters) -> Tensor[]");

}  // namespace groupdis
