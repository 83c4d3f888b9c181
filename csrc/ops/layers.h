// Activations come as rows of channels: (N, C), or (N, C, H, W) in channels-last memory.
// A `slope` below zero selects SiLU.
#pragma once

#include <algorithm>
#include <numeric>

#include "math/layers.h"
#include "ops/tensors.h"

namespace groupdis {

template <class A>
Dropout<A> read_dropout(Call& call, double chance, const MaybeTensor& key) {
  STD_TORCH_CHECK(chance == 0 || key, "groupdis: dropout needs a key");
  return {A(chance), call.flat<int64_t>(key, 1)};
}

// Rows of a few channels would leave most SIMD lanes idle, so the CPU takes several rows as one.
template <class T>
struct JoinedRows {
  int64_t rows, width, channels;
  const T* bias;

  JoinedRows(Call& call, const Tensor& x, const Tensor& biases, double dropout)
      : rows(x.numel() / greater(x.size(1), 1)),
        width(x.size(1)),
        channels(width),
        bias(call.flat<T>(biases, width)) {
    if (!Call::kOnHost || dropout > 0 || channels >= 16 || rows < 1024) return;
    const int64_t joined = std::gcd(rows, int64_t{64});
    T* repeated = call.scratch<T>(joined, channels).data;
    for (int64_t i = 0; i < joined; ++i) std::copy_n(bias, channels, repeated + i * channels);
    rows /= joined, width *= joined, bias = repeated;
  }

  template <class U>
  Matrix<U> of(const Call& call, const Tensor& x, const Tensor& like) const {
    STD_TORCH_CHECK(x.sizes().equals(like.sizes()), "groupdis: wrong shape");
    STD_TORCH_CHECK(x.numel() == 0 || channels == 1 || x.stride(1) == 1,
                    "groupdis: channels must lie last in memory");
    return {call.dense<U>(x, rows * width), width};
  }
};

// Without `x`, it works in place.
inline void bias_activation_(const Tensor& out, const MaybeTensor& x, const Tensor& bias,
                             double slope, double dropout, const MaybeTensor& key) {
  Call call(out);
  with_float_type(out, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    const JoinedRows<T> view(call, out, bias, dropout);
    const Matrix<T> results = view.template of<T>(call, out, out);
    const Matrix<const T> inputs = view.template of<const T>(call, x ? *x : out, out);
    const int64_t rows = view.rows, width = view.width;
    with_flag(dropout > 0, [&](auto drop) {
      const BiasActivation<T, decltype(drop)::value> kernel{
          inputs, view.bias, {A(slope)}, read_dropout<A>(call, dropout, key), results, width};
      call.map<A>(rows, drop ? quarter_of(width) : width, drop ? 64 : slope < 0 ? 8 : 2, kernel);
    });
  });
}
GD_OP(bias_activation_,
      "(Tensor(a!) out, Tensor? x, Tensor bias, float slope, float dropout, Tensor? key) -> ()");

template <class T>
void sum_columns(Call& call, Matrix<Acc<T>> sums, int64_t rows, int64_t width, T* total) {
  using A = Acc<T>;
  // On a GPU, a thread's run of loads takes long, and many threads can share the last sum.
  constexpr int64_t kRun = Call::kOnHost ? 128 : 16, kLast = Call::kOnHost ? kRun : 4096;
  for (; rows > kLast; rows = ceil_div(rows, kRun)) {
    const Matrix<A> fewer = call.scratch<A>(ceil_div(rows, kRun), width);
    call.map<A>(ceil_div(rows, kRun), width, kRun,
                SumColumns<A, A>{sums, fewer, rows, kRun, width});
    sums = fewer;
  }
  if constexpr (Call::kOnHost) {
    call.map<A>(1, width, rows, SumColumns<A, T>{sums, {total, width}, rows, kRun, width});
  } else {
    call.reduce<A>(width, rows, 1, SumColumn<A, T>{sums, total, rows});
  }
}

// Returns the gradients of the input and of the bias. The first is empty if it equals `grad`, and
// the second unless `for_bias`.
inline std::tuple<Tensor, Tensor> bias_activation_backward(const Tensor& grad, const Tensor& saved,
                                                           const Tensor& bias, double slope,
                                                           double dropout, const MaybeTensor& key,
                                                           bool for_bias) {
  Call call(saved);
  return with_float_type(saved, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    const JoinedRows<T> view(call, saved, bias, dropout);
    const Matrix<const T> values = view.template of<const T>(call, saved, saved);
    const int64_t rows = view.rows, width = view.width, channels = view.channels;
    const bool changes = slope != 1 || dropout > 0;
    const Tensor result =
        changes ? call.empty<T>(saved.sizes(), saved.strides()) : call.empty<T>({0});
    const Tensor grad_bias = call.empty<T>({for_bias ? channels : 0}, {1});
    const Matrix<T> grad_in{changes ? static_cast<T*>(result.data_ptr()) : nullptr, width};
    Matrix<const T> from_above = view.template of<const T>(call, grad, saved);
    A kept = 1 / (1 - dropout);
    if (dropout > 0 && slope != 0) {  // only a ReLU's output shows what was dropped
      call.map<A>(
          rows, quarter_of(width), 64,
          ReplayDropout<T>{from_above, read_dropout<A>(call, dropout, key), grad_in, width});
      from_above = grad_in;
      kept = 1;
    }
    const int64_t runs = ceil_div(rows, kRowsPerSum);
    const Matrix<A> sums = call.scratch<A>(for_bias ? runs : 0, width);
    call.map<A>(runs, width, (slope < 0 ? 8 : 3) * kRowsPerSum,
                BiasActivationBackward<T>{
                    from_above, values, view.bias, {A(slope)}, kept, grad_in, sums, rows, width});
    if (for_bias && channels > 0) {
      sum_columns(call, {sums.data, channels}, runs * width / channels, channels,
                  static_cast<T*>(grad_bias.data_ptr()));
    }
    return std::tuple{result, grad_bias};
  });
}
GD_OP(bias_activation_backward,
      "(Tensor grad, Tensor saved, Tensor bias, float slope, float dropout, Tensor? key,"
      " bool for_bias) -> (Tensor, Tensor)");

}  // namespace groupdis
