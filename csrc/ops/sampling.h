// One op serves reparameterize and sample_pool; without `groups` nothing is pooled.
#pragma once

#include "math/sampling.h"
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

// Returns z, the KL, then the noise if `source` is a key, then the index if there are groups.
inline std::vector<Tensor> sample(const Tensor& mu, const Tensor& logvar, const Tensor& source,
                                  const MaybeTensor& prior_mu, const MaybeTensor& prior_logvar,
                                  const MaybeTensor& groups, int64_t group_dims,
                                  int64_t num_groups) {
  Call call(mu);
  return with_float_type(mu, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    const auto [rows, width] = matrix_shape(mu);
    const Gaussians<T> gaussians = read_gaussians<T>(call, mu, logvar, prior_mu, prior_logvar);
    const Output<T> z(call, rows, width);
    std::vector<Tensor> results{z.tensor, call.empty<A>({rows}, {1})};
    A* kl = static_cast<A*>(results[1].data_ptr());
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
    if (groups) {
      STD_TORCH_CHECK(0 <= group_dims && group_dims <= width, "groupdis: wrong group_dims");
      results.push_back(index_groups(call, *groups, rows, num_groups, Caller::kSamplePool));
      const Matrix<T> pooled = z.from_column(width - group_dims);
      broadcast_means<T>(call, results.back(), pooled, pooled, rows, group_dims);
    }
    return results;
  });
}

// Returns the gradients of mu and logvar, then that of the noise and those of the prior if wanted.
inline std::vector<Tensor> sample_backward(const MaybeTensor& grad_z, const MaybeTensor& grad_kl,
                                           const Tensor& mu, const Tensor& logvar,
                                           const Tensor& noise, const MaybeTensor& prior_mu,
                                           const MaybeTensor& prior_logvar,
                                           const MaybeTensor& index, int64_t group_dims,
                                           bool for_noise, bool for_prior) {
  Call call(mu);
  return with_float_type(mu, [&](auto type) {
    using T = decltype(type);
    int64_t rows, width;
    std::tie(rows, width) = matrix_shape(mu);
    STD_TORCH_CHECK(0 <= group_dims && group_dims <= (index ? width : 0),
                    "groupdis: wrong group_dims");
    std::vector<Tensor> results;
    const auto output = [&](bool wanted) -> Matrix<T> {
      if (!wanted) return {};
      const Output<T> out(call, rows, width);
      results.push_back(out.tensor);
      return out;
    };
    const SampleBackward<T> kernel{read_gaussians<T>(call, mu, logvar, prior_mu, prior_logvar),
                                   call.input<T>(noise, rows, width),
                                   call.input<T>(grad_z, rows, width),
                                   call.input<Acc<T>>(grad_kl, rows, 1),
                                   width - group_dims,
                                   output(true),
                                   output(true),
                                   output(for_noise),
                                   output(for_prior),
                                   output(for_prior)};
    if (index && kernel.grad_z) {
      broadcast_means<T>(call, *index, kernel.grad_z.from_column(kernel.first_pooled),
                         kernel.grad_mu.from_column(kernel.first_pooled), rows, group_dims);
    }
    call.map<Acc<T>>(rows, width, 10, kernel);
    return results;
  });
}

}  // namespace groupdis
