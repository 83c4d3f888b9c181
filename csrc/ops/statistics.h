#pragma once

#include "math/statistics.h"
#include "ops/tensors.h"

namespace groupdis {

template <class A, class Rule>
void by_column(Call& call, int64_t rows, int64_t width, int64_t cost, const Rule& rule) {
  const int64_t parts = greater(1, lesser(width / 16, 16));
  const ByColumn<!Call::kOnHost, Rule> kernel{rule, rows, width, parts};
  if (Call::kOnHost) return call.map<A>(parts, width / parts, cost * rows, kernel);
  call.reduce<A>(width, rows, cost, kernel);
}

inline Tensor standardized(const Tensor& x, double epsilon, const MaybeTensor& grad) {
  Call call(x);
  return with_wide_type(x, [&](auto type) {
    using A = decltype(type);
    const auto [rows, width] = matrix_shape(x);
    const Output<A> out(call, rows, width);
    const Matrix<const A> values = call.input<A>(x, rows, width);
    by_column<A>(call, rows, width, 4,
                 Standardize<A>{values, call.input<A>(grad, rows, width), A(epsilon), out});
    return out.tensor;
  });
}

inline Tensor standardize(const Tensor& x, double epsilon) { return standardized(x, epsilon, {}); }
GD_OP(standardize, "(Tensor x, float epsilon) -> Tensor");

inline Tensor standardize_backward(const Tensor& grad, const Tensor& x, double epsilon) {
  return standardized(x, epsilon, grad);
}
GD_OP(standardize_backward, "(Tensor grad, Tensor x, float epsilon) -> Tensor");

// `sizes` are those of the codes that lie side by side in the columns.
inline void track_signal_(const Tensor& signal, const Tensor& noise, const Tensor& mask,
                          const Tensor& mu, const Tensor& logvar, const std::vector<int64_t>& sizes,
                          double rate, double share, double enough) {
  Call call(mu);
  with_wide_type(mu, [&](auto type) {
    using A = decltype(type);
    int64_t rows, width, first = 0;
    std::tie(rows, width) = matrix_shape(mu);
    const Matrix<const A> means = call.input<A>(mu, rows, width);
    const Matrix<const A> logvars = call.input<A>(logvar, rows, width);
    A *strong = call.dense<A>(signal, width), *weak = call.dense<A>(noise, width);
    by_column<A>(call, rows, width, 12, TrackSignal<A>{means, logvars, A(rate), strong, weak});
    call.join<A, MarkSignal<A>>();
    for (const int64_t size : sizes) {
      STD_TORCH_CHECK(0 <= size && size <= width - first, "groupdis: wrong sizes");
      call.reduce<A>(1, size, 4,
                     MarkSignal<A>{strong + first, weak + first, size, A(share), A(enough),
                                   call.dense<A>(mask, width) + first});
      first += size;
    }
  });
}
GD_OP(track_signal_,
      "(Tensor(a!) signal, Tensor(b!) noise, Tensor(c!) mask, Tensor mu, Tensor logvar,"
      " int[] sizes, float rate, float share, float enough) -> ()");

}  // namespace groupdis
