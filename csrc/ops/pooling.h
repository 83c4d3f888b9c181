#pragma once

#include "math/pooling.h"
#include "ops/segments.h"

namespace groupdis {

// What broadcast_means launches for a small batch.
template <class T>
using Averaging = ReduceGroups<Acc<T>, MeanRule<T>>;

template <class T>
void broadcast_means(Call& call, const Tensor& index, Matrix<const T> in, Matrix<T> out,
                     int64_t rows, int64_t width, bool leave_out) {
  using A = Acc<T>;
  if (rows == 0 || width == 0) return;
  Segments segments = read_segments(call, index, rows);
  if constexpr (Call::kOnHost) {  // skip the empty groups at the end
    segments.groups = bound<false>(segments.offsets, segments.groups, rows);
  }
  const MeanRule<T> rule{in, out, segments, call.scratch<A>(segments.tiles, width), leave_out};
  reduce_segments<A, MeanRule<T>>(call, {rule, segments, width, rule.partial}, 3);
  call.map<A>(segments.tiles, width, 2 << segments.tile_bits, BroadcastTiles<T>{rule, width});
}

inline Tensor means_by_index(Call& call, const Tensor& z, const Tensor& index, bool leave_out) {
  return with_float_type(z, [&](auto type) {
    using T = decltype(type);
    const auto [rows, width] = matrix_shape(z);
    const Output<T> out(call, rows, width);
    broadcast_means<T>(call, index, call.input<T>(z, rows, width), out, rows, width, leave_out);
    return out.tensor;
  });
}

GD_ID_ERROR(GroupMeanIdError, "groupdis.group_mean: group id out of range");

inline std::tuple<Tensor, Tensor> group_mean(const Tensor& z, const Tensor& groups,
                                             int64_t num_groups, bool leave_out) {
  Call call(z);
  call.join<float, Indexing<GroupMeanIdError>, Averaging<float>>();
  const Tensor index =
      index_groups<GroupMeanIdError>(call, groups, matrix_shape(z).first, num_groups);
  return {means_by_index(call, z, index, leave_out), index};
}
GD_OP(group_mean,
      "(Tensor z, Tensor groups, SymInt num_groups, bool leave_out) -> (Tensor, Tensor)");

// Either mean with its broadcast is a symmetric linear map, so this is the same map applied again.
inline Tensor group_mean_backward(const Tensor& grad, const Tensor& index, bool leave_out) {
  Call call(grad);
  return means_by_index(call, grad, index, leave_out);
}
GD_OP(group_mean_backward, "(Tensor grad, Tensor index, bool leave_out) -> Tensor");

GD_ID_ERROR(PoolGaussiansIdError, "groupdis.pool_gaussians: group id out of range");

inline std::tuple<Tensor, Tensor, Tensor> pool_gaussians(const Tensor& mu, const Tensor& logvar,
                                                         const Tensor& groups, int64_t num_groups,
                                                         bool product) {
  STD_TORCH_CHECK(num_groups >= 0, "groupdis: pool_gaussians needs num_groups");
  Call call(mu);
  return with_float_type(mu, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    int64_t rows, width;
    std::tie(rows, width) = matrix_shape(mu);
    call.join<T, Indexing<PoolGaussiansIdError>, ReduceGroups<A, GaussianRule<T, true>>,
              ReduceGroups<A, GaussianRule<T, false>>>();
    const Tensor index = index_groups<PoolGaussiansIdError>(call, groups, rows, num_groups);
    const Segments segments = read_segments(call, index, rows);
    const Output<A> pooled_mu(call, num_groups, width), pooled_logvar(call, num_groups, width);
    with_flag(product, [&](auto flag) {
      using Rule = GaussianRule<T, decltype(flag)::value>;
      const Rule rule{call.input<T>(mu, rows, width), call.input<T>(logvar, rows, width), pooled_mu,
                      pooled_logvar};
      const Matrix<A> partial = call.scratch<A>(segments.tiles * Rule::kSize, width);
      reduce_segments<A, Rule>(call, {rule, segments, width, partial}, 10);
    });
    return std::tuple{pooled_mu.tensor, pooled_logvar.tensor, index};
  });
}
GD_OP(pool_gaussians,
      "(Tensor mu, Tensor logvar, Tensor groups, SymInt num_groups, bool product)"
      " -> (Tensor, Tensor, Tensor)");

inline std::tuple<Tensor, Tensor> pool_gaussians_backward(
    const Tensor& grad_pooled_mu, const Tensor& grad_pooled_logvar, const Tensor& mu,
    const Tensor& logvar, const Tensor& groups, const Tensor& index, const Tensor& pooled_mu,
    const Tensor& pooled_logvar, bool product) {
  Call call(mu);
  return with_float_type(mu, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    int64_t rows, width;
    std::tie(rows, width) = matrix_shape(mu);
    const Segments segments = read_segments(call, index, rows);
    const auto pooled = [&](const Tensor& t) { return call.input<A>(t, segments.groups, width); };
    const Output<T> grad_mu(call, rows, width), grad_logvar(call, rows, width);
    with_flag(product, [&](auto flag) {
      call.map<A>(rows, width, 10,
                  GaussianPoolBackward<T, decltype(flag)::value>{
                      call.input<T>(mu, rows, width), call.input<T>(logvar, rows, width),
                      call.flat<int64_t>(groups, rows), segments.offsets, pooled(pooled_mu),
                      pooled(pooled_logvar), pooled(grad_pooled_mu), pooled(grad_pooled_logvar),
                      grad_mu, grad_logvar, width});
    });
    return std::tuple{grad_mu.tensor, grad_logvar.tensor};
  });
}
GD_OP(pool_gaussians_backward,
      "(Tensor grad_pooled_mu, Tensor grad_pooled_logvar, Tensor mu, Tensor logvar,"
      " Tensor groups, Tensor index, Tensor pooled_mu, Tensor pooled_logvar, bool product)"
      " -> (Tensor, Tensor)");

}  // namespace groupdis
