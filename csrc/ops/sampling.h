// One op serves reparameterize and sample_pool; without `groups` nothing is pooled. It pools the
// samples or, with `leave_out`, the Gaussians that they are drawn from.
#pragma once

#include "math/dense.h"
#include "math/sampling.h"
#include "ops/losses.h"
#include "ops/pooling.h"

namespace groupdis {

template <class T>
Gaussians<T> read_gaussians(Call& call, const Tensor& mu, const Tensor& logvar,
                            const MaybeTensor& prior_mu, const MaybeTensor& prior_logvar) {
  STD_TORCH_CHECK(bool(prior_mu) == bool(prior_logvar), "groupdis: half a prior");
  const auto [rows, width] = matrix_shape(mu);
  return {call.input<T>(mu, rows, width), call.input<T>(logvar, rows, width),
          call.input<T>(prior_mu, rows, width), call.input<T>(prior_logvar, rows, width), width};
}

GD_ID_ERROR(SamplePoolIdError, "groupdis.sample_pool: group id out of range");

// Returns z and the KL. With `leave_out` there follow the batch's mean KL of the unpooled and of
// the pooled columns, and the mu and logvar drawn from. Then come the noise if `source` is a key,
// and the index if there are groups.
inline std::vector<Tensor> sample(const Tensor& mu, const Tensor& logvar, const Tensor& source,
                                  const MaybeTensor& prior_mu, const MaybeTensor& prior_logvar,
                                  const MaybeTensor& groups, int64_t group_dims, int64_t num_groups,
                                  bool leave_out) {
  Call call(mu);
  return with_float_type(mu, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    int64_t rows, width;
    std::tie(rows, width) = matrix_shape(mu);
    STD_TORCH_CHECK(0 <= group_dims && group_dims <= width && (groups || !leave_out),
                    "groupdis: wrong group_dims");
    call.join<T, Indexing<SamplePoolIdError>, Convert<T, T, T>, Averaging<T>, SplitKl<T>, Means<A>,
              Sample<T, true>, Sample<T, false>>();
    Gaussians<T> gaussians = read_gaussians<T>(call, mu, logvar, prior_mu, prior_logvar);
    MaybeTensor index;
    if (groups) index = index_groups<SamplePoolIdError>(call, *groups, rows, num_groups);
    const Output<T> z(call, rows, width);
    std::vector<Tensor> results{z.tensor, call.empty<A>({rows}, {1})};
    A* kl = static_cast<A*>(results[1].data_ptr());
    const int64_t split = width - group_dims;
    if (leave_out) {
      const Means<A> means{call.scratch<A>(2, rows),
                           rows,
                           rows,
                           {new_scalar<A>(call, results), new_scalar<A>(call, results)}};
      for (Matrix<const T>* given : {&gaussians.mu, &gaussians.logvar}) {
        const Matrix<T> pooled = new_matrix<T>(call, results, rows, width);
        call.map<A>(rows, split, 1, Convert<T, T, T>{*given, pooled, split, {}, {}});
        broadcast_means<T>(call, *index, given->from_column(split), pooled.from_column(split), rows,
                           group_dims, true);
        *given = pooled;
      }
      call.reduce<A>(rows, width, 20, SplitKl<T>{gaussians, split, means.terms});
      call.reduce<A>(2, rows, 1, means);
    }
    if (holds<int64_t>(source)) {
      const Output<T> drawn(call, rows, width);
      const int64_t* key = call.flat<int64_t>(source, 1);
      call.reduce<A>(rows, quarter_of(width), 160,
                     Sample<T, true>{gaussians, {}, key, drawn, z, kl});
      results.push_back(drawn.tensor);
    } else {
      const Matrix<const T> noise = call.input<T>(source, rows, width);
      call.reduce<A>(rows, width, 10, Sample<T, false>{gaussians, noise, nullptr, {}, z, kl});
    }
    if (index) results.push_back(*index);
    if (index && !leave_out) {
      const Matrix<T> pooled = z.from_column(split);
      broadcast_means<T>(call, *index, pooled, pooled, rows, group_dims, false);
    }
    return results;
  });
}
GD_OP(sample,
      "(Tensor mu, Tensor logvar, Tensor source, Tensor? prior_mu, Tensor? prior_logvar,"
      " Tensor? groups, SymInt group_dims, SymInt num_groups, bool leave_out) -> Tensor[]");

// Returns the gradients of mu and logvar, then that of the noise and those of the prior if wanted.
// It takes the mu and logvar that were drawn from.
inline std::vector<Tensor> sample_backward(
    const MaybeTensor& grad_z, const MaybeTensor& grad_kl, const MaybeTensor& grad_first_kl,
    const MaybeTensor& grad_second_kl, const Tensor& mu, const Tensor& logvar, const Tensor& noise,
    const MaybeTensor& prior_mu, const MaybeTensor& prior_logvar, const MaybeTensor& index,
    int64_t group_dims, bool leave_out, bool for_noise, bool for_prior) {
  Call call(mu);
  return with_float_type(mu, [&](auto type) {
    using T = decltype(type);
    int64_t rows, width;
    std::tie(rows, width) = matrix_shape(mu);
    STD_TORCH_CHECK(0 <= group_dims && group_dims <= (index ? width : 0),
                    "groupdis: wrong group_dims");
    call.join<T, Averaging<T>, SampleBackward<T>>();
    std::vector<Tensor> results;
    const auto output = [&](bool on) { return new_matrix<T>(call, results, rows, width, on); };
    const int64_t split = width - group_dims;
    const SampleBackward<T> kernel{read_gaussians<T>(call, mu, logvar, prior_mu, prior_logvar),
                                   call.input<T>(noise, rows, width),
                                   call.input<T>(grad_z, rows, width),
                                   call.input<Acc<T>>(grad_kl, rows, 1),
                                   call.flat<Acc<T>>(grad_first_kl, 1),
                                   call.flat<Acc<T>>(grad_second_kl, 1),
                                   rows,
                                   split,
                                   leave_out ? width : split,
                                   output(true),
                                   output(true),
                                   output(for_noise),
                                   output(for_prior),
                                   output(for_prior)};
    const auto pool = [&](Matrix<const T> in, Matrix<T> out) {
      broadcast_means<T>(call, index.value(), in.from_column(split), out.from_column(split), rows,
                         group_dims, leave_out);
    };
    if (index && kernel.grad_z && !leave_out) pool(kernel.grad_z, kernel.grad_mu);
    call.map<Acc<T>>(rows, width, 10, kernel);
    if (leave_out) {
      pool(kernel.grad_mu, kernel.grad_mu);
      pool(kernel.grad_logvar, kernel.grad_logvar);
    }
    return results;
  });
}
GD_OP(sample_backward,
      "(Tensor? grad_z, Tensor? grad_kl, Tensor? grad_first_kl, Tensor? grad_second_kl,"
      " Tensor mu, Tensor logvar, Tensor noise, Tensor? prior_mu, Tensor? prior_logvar,"
      " Tensor? index, SymInt group_dims, bool leave_out, bool for_noise, bool for_prior)"
      " -> Tensor[]");

}  // namespace groupdis
