#pragma once

#include "math/fellows.h"
#include "ops/losses.h"
#include "ops/pooling.h"

namespace groupdis {

template <class A>
Fellows<A> read_fellows(Call& call, const Tensor& x, const Tensor& mean, const Tensor& index,
                        double near) {
  const auto [rows, width] = matrix_shape(x);
  A* sizes = call.scratch<A>(1, rows).data;
  call.map<A>(rows, 1, 8, DescribeRows<A>{read_segments(call, index, rows), sizes, nullptr});
  return {
      call.input<A>(x, rows, width), call.input<A>(mean, rows, width), sizes, rows, width, A(near)};
}

GD_ID_ERROR(CompareFellowsIdError, "groupdis.compare_fellows: group id out of range");

// Returns the fellows' means, the batch's mean spread, and the index.
inline std::vector<Tensor> compare_fellows(const Tensor& x, const Tensor& groups, double near,
                                           int64_t num_groups) {
  Call call(x);
  return with_wide_type(x, [&](auto type) {
    using A = decltype(type);
    const auto [rows, width] = matrix_shape(x);
    call.join<A, Indexing<CompareFellowsIdError>, Averaging<A>, DescribeRows<A>, CompareFellows<A>,
              Means<A>>();
    const Tensor index = index_groups<CompareFellowsIdError>(call, groups, rows, num_groups);
    std::vector<Tensor> results{means_by_index(call, x, index, true)};
    const Fellows<A> fellows = read_fellows<A>(call, x, results[0], index, near);
    const Means<A> means{call.scratch<A>(1, rows), rows, rows, {new_scalar<A>(call, results)}};
    call.reduce<A>(rows, width, 6, CompareFellows<A>{fellows, means.terms[0]});
    call.reduce<A>(1, rows, 1, means);
    results.push_back(index);
    return results;
  });
}
GD_OP(compare_fellows, "(Tensor x, Tensor groups, float near, SymInt num_groups) -> Tensor[]");

inline Tensor compare_fellows_backward(const MaybeTensor& grad_mean, const MaybeTensor& grad_spread,
                                       const Tensor& x, const Tensor& index, double near) {
  Call call(x);
  return with_wide_type(x, [&](auto type) {
    using A = decltype(type);
    call.join<A, Averaging<A>, DescribeRows<A>, CompareFellowsBackward<A>, AddTo<A>>();
    const Tensor mean = means_by_index(call, x, index, true);
    const auto [rows, width] = matrix_shape(x);
    const Output<A> out(call, rows, width);
    const Matrix<A> through = call.scratch<A>(rows, width);
    call.reduce<A>(rows, width, 8,
                   CompareFellowsBackward<A>{read_fellows<A>(call, x, mean, index, near),
                                             call.input<A>(grad_mean, rows, width),
                                             call.flat<A>(grad_spread, 1), out, through});
    broadcast_means<A>(call, index, through, through, rows, width, true);
    call.map<A>(rows, width, 1, AddTo<A>{out, through, width});
    return out.tensor;
  });
}
GD_OP(compare_fellows_backward,
      "(Tensor? grad_mean, Tensor? grad_spread, Tensor x, Tensor index, float near) -> Tensor");

}  // namespace groupdis
