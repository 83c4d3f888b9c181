// Activations come as rows of channels: (N, C), or (N, C, H, W) in channels-last memory.
// A `slope` below zero selects SiLU.
#pragma once

#include "math/layers.h"
#include "math/patches.h"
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
Dropout<A> read_dropout(Call& call, double chance, const MaybeTensor& key) {
  STD_TORCH_CHECK(chance == 0 || key, "groupdis: dropout needs a key");
  return {A(chance), call.flat<int64_t>(key, 1)};
}

// Without `x`, it works in place.
inline void bias_activation_(const Tensor& out, const MaybeTensor& x, const Tensor& bias,
                             double slope, double dropout, const MaybeTensor& key) {
  Call call(out);
  with_float_type(out, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    const Matrix<T> results = channel_rows<T>(call, out, out);
    const Matrix<const T> inputs = channel_rows<const T>(call, x ? *x : out, out);
    const int64_t width = results.stride, rows = out.numel() / greater(width, 1);
    with_flag(slope < 0, [&](auto silu) {
      with_flag(dropout > 0, [&](auto drop) {
        const BiasActivation<T, decltype(silu)::value, decltype(drop)::value> kernel{
            inputs,   call.flat<T>(bias, width),
            A(slope), read_dropout<A>(call, dropout, key),
            results,  width};
        call.map<A>(rows, drop ? quarter_of(width) : width, drop ? 64 : silu ? 8 : 2, kernel);
      });
    });
  });
}

template <class T>
void sum_columns(Call& call, Matrix<Acc<T>> sums, int64_t rows, int64_t width, T* total) {
  using A = Acc<T>;
  constexpr int64_t kRun = 128;
  for (; rows > kRun; rows = ceil_div(rows, kRun)) {
    const Matrix<A> fewer = call.scratch<A>(ceil_div(rows, kRun), width);
    call.map<A>(ceil_div(rows, kRun), width, kRun,
                SumColumns<A, A>{sums, fewer, rows, kRun, width});
    sums = fewer;
  }
  call.map<A>(1, width, rows, SumColumns<A, T>{sums, {total, width}, rows, kRun, width});
}

// Returns the gradients of the input and of the bias; the second is empty unless `for_bias`.
inline std::tuple<Tensor, Tensor> bias_activation_backward(const Tensor& grad, const Tensor& saved,
                                                           const Tensor& bias, double slope,
                                                           double dropout, const MaybeTensor& key,
                                                           bool for_bias) {
  Call call(saved);
  return with_float_type(saved, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    const Matrix<const T> values = channel_rows<const T>(call, saved, saved);
    const int64_t width = values.stride, rows = saved.numel() / greater(width, 1);
    const Tensor result = call.empty<T>(saved.sizes(), saved.strides());
    const Tensor grad_bias = call.empty<T>({for_bias ? width : 0}, {1});
    const Matrix<T> grad_in{static_cast<T*>(result.data_ptr()), width};
    Matrix<const T> from_above = channel_rows<const T>(call, grad, saved);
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
    with_flag(slope < 0, [&](auto silu) {
      call.map<A>(runs, width, (silu ? 8 : 3) * kRowsPerSum,
                  BiasActivationBackward<T, decltype(silu)::value>{
                      from_above, values, call.flat<T>(bias, width), kept, A(slope), grad_in, sums,
                      rows, width});
    });
    if (for_bias) sum_columns(call, sums, runs, width, static_cast<T*>(grad_bias.data_ptr()));
    return std::tuple{result, grad_bias};
  });
}

inline void fold_patches_(const Tensor& out, const Tensor& patches) {
  STD_TORCH_CHECK(out.dim() == 4 && out.is_contiguous(), "groupdis: wrong shape or layout");
  Call call(out);
  with_float_type(out, [&](auto type) {
    using T = decltype(type);
    const int64_t images = out.size(0), height = out.size(1), width = out.size(2),
                  channels = out.size(3);
    const int64_t taps = images * (height / 2) * (width / 2) * 16 * channels;
    call.map<Acc<T>>(images * height, channels, 8 * width,
                     FoldPatches<T>{call.flat<T>(patches, taps), call.dense<T>(out, out.numel()),
                                    height / 2, width / 2, height, width, channels});
  });
}

}  // namespace groupdis
