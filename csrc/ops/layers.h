// Activations come as rows of channels: (N, C), or (N, C, H, W) in channels-last memory.
#pragma once

#include "math/layers.h"
#include "ops/tensors.h"

namespace groupdis {

template <class T>
Matrix<T> channel_rows(const Call& call, const Tensor& x, const Tensor& like) {
  STD_TORCH_CHECK(x.dim() > 1 && x.sizes().equals(like.sizes()), "groupdis: wrong shape");
  STD_TORCH_CHECK(x.numel() == 0 || x.size(1) == 1 || x.stride(1) == 1,
                  "groupdis: channels must lie last in memory");
  return {call.dense<T>(x, x.numel()), x.size(1)};
}

template <class A>
Activation<A> read_activation(Call& call, double slope, double dropout, const MaybeTensor& key) {
  STD_TORCH_CHECK(dropout == 0 || key, "groupdis: dropout needs a key");
  return {A(slope), A(dropout), call.flat<int64_t>(key, 1)};
}

inline void bias_activation_(const Tensor& x, const Tensor& bias, double slope, double dropout,
                             const MaybeTensor& key) {
  Call call(x);
  with_float_type(x, [&](auto type) {
    using T = decltype(type);
    const Matrix<T> values = channel_rows<T>(call, x, x);
    const int64_t width = values.stride, rows = x.numel() / greater(width, 1);
    const auto activation = read_activation<Acc<T>>(call, slope, dropout, key);
    with_flag(dropout > 0, [&](auto flag) {
      const BiasActivation<T, decltype(flag)::value> kernel{values, call.flat<T>(bias, width),
                                                            activation, values, width};
      call.map<Acc<T>>(rows, flag ? quarter_of(width) : width, flag ? 64 : 2, kernel);
    });
  });
}

// Returns the gradients of the input and of the bias; the second is empty unless `for_bias`.
inline std::tuple<Tensor, Tensor> bias_activation_backward(const Tensor& grad, const Tensor& out,
                                                           double slope, double dropout,
                                                           const MaybeTensor& key, bool for_bias) {
  Call call(out);
  return with_float_type(out, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    const Matrix<const T> outputs = channel_rows<const T>(call, out, out);
    const int64_t width = outputs.stride, rows = out.numel() / greater(width, 1);
    const Tensor result = call.empty<T>(out.sizes(), out.strides());
    const Tensor grad_bias = call.empty<T>({for_bias ? width : 0}, {1});
    const Matrix<T> grad_in{static_cast<T*>(result.data_ptr()), width};
    Matrix<const T> from_above = channel_rows<const T>(call, grad, out);
    A kept = 1 / (1 - dropout);
    if (dropout > 0 && slope != 0) {  // a zero in the output may or may not have been dropped
      const auto activation = read_activation<A>(call, slope, dropout, key);
      call.map<A>(rows, quarter_of(width), 64,
                  ReplayDropout<T>{from_above, activation, grad_in, width});
      from_above = grad_in;
      kept = 1;
    }
    int64_t left = ceil_div(rows, kRowsPerSum);
    Matrix<A> sums = call.scratch<A>(for_bias ? left : 0, width);
    call.map<A>(
        left, width, 3 * kRowsPerSum,
        BiasActivationBackward<T>{from_above, outputs, kept, A(slope), grad_in, sums, rows, width});
    if (for_bias) {
      constexpr int64_t kRun = 128;
      for (; left > kRun; left = ceil_div(left, kRun)) {
        const Matrix<A> fewer = call.scratch<A>(ceil_div(left, kRun), width);
        call.map<A>(ceil_div(left, kRun), width, kRun,
                    SumColumns<A, A>{sums, fewer, left, kRun, width});
        sums = fewer;
      }
      const Matrix<T> total{static_cast<T*>(grad_bias.data_ptr()), width};
      call.map<A>(1, width, left, SumColumns<A, T>{sums, total, left, kRun, width});
    }
    return std::tuple{result, grad_bias};
  });
}

}  // namespace groupdis
