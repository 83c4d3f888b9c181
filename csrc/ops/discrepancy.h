#pragma once

#include "math/discrepancy.h"
#include "ops/losses.h"
#include "ops/segments.h"

namespace groupdis {

GD_ID_ERROR(DiscrepancyIdError, "groupdis.group_discrepancy: group id out of range");

// Returns the loss or, given `upstream`, its gradient, for which the distances are found again.
inline Tensor group_discrepancy(const Tensor& x, const Tensor& groups, double sharpness,
                                const MaybeTensor& upstream) {
  Call call(x);
  return with_wide_type(x, [&](auto type) {
    using A = decltype(type);
    const auto [rows, width] = matrix_shape(x);
    STD_TORCH_CHECK(rows > 0 && width > 0, "groupdis: wrong shape");
    call.join<A, Indexing<DiscrepancyIdError>, DescribeRows<A>, ListColumns<A>, PairDistances<A>,
              PairKernels<A>, Means<A>, DiscrepancyGradient<A>>();
    const Matrix<A> facts = call.scratch<A>(2, rows);
    const Discrepancy<A> job{call.input<A>(x, rows, width),
                             call.scratch<A>(width, rows),
                             call.scratch<A>(rows, rows),
                             facts[0],
                             facts[1],
                             call.scratch<A>(2, rows),
                             call.scratch<A>(1, 3).data,
                             rows,
                             width,
                             A(sharpness)};
    const A* factor = call.flat<A>(upstream, 1);
    const Tensor index = index_groups<DiscrepancyIdError>(call, groups, rows, -1);
    call.map<A>(rows, 1, 8, DescribeRows<A>{read_segments(call, index, rows), facts[0], facts[1]});
    call.map<A>(rows, 1, width, ListColumns<A>{job});
    call.reduce<A>(rows, rows, 2 * width, PairDistances<A>{job});
    call.reduce<A>(2, rows, 1, Means<A>{job.terms, rows, 1, {job.sums, job.sums + 1}});
    call.reduce<A>(rows, rows, 30, PairKernels<A>{job, factor != nullptr});
    std::vector<Tensor> results;
    A* total = factor ? job.sums + 2 : new_scalar<A>(call, results);
    call.reduce<A>(1, rows, 1, Means<A>{job.terms, rows, 1, {total}});
    if (factor) {
      const Matrix<A> grad = new_matrix<A>(call, results, rows, width);
      call.map<A>(rows, width, 2 * rows, DiscrepancyGradient<A>{job, factor, grad});
    }
    return results[0];
  });
}
GD_OP(group_discrepancy, "(Tensor x, Tensor groups, float sharpness, Tensor? upstream) -> Tensor");

}  // namespace groupdis
