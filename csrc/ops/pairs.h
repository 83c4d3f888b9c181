#pragma once

#include "math/pairs.h"
#include "ops/losses.h"
#include "ops/segments.h"

namespace groupdis {

GD_ID_ERROR(PairLossIdError, "groupdis.pair_loss: group id out of range");

// Returns the loss and the information. Given `upstream`, it returns the wanted gradients instead.
// The scores are made again for those, so that nothing of the batch's squared size is kept.
inline std::vector<Tensor> pair_loss(const Tensor& queries, const Tensor& keys,
                                     const Tensor& groups, int64_t similarity, double scale,
                                     bool uniform, bool balanced, const MaybeTensor& upstream,
                                     bool for_queries, bool for_keys) {
  Call call(queries);
  return with_wide_type(queries, [&](auto type) {
    using A = decltype(type);
    const auto [rows, width] = matrix_shape(queries);
    STD_TORCH_CHECK(width > 0, "groupdis: wrong shape");
    call.join<A, PairOperands<A>, Multiplying<A>, Indexing<PairLossIdError>, DescribeRows<A>,
              PairSoftmax<A>, Means<A>, PairOperandsBackward<A>>();
    const PairOperands<A> codes{call.input<A>(queries, rows, width),
                                call.input<A>(keys, rows, width),
                                call.scratch<A>(2 * rows, width + 1),
                                rows,
                                width,
                                Similarity(similarity),
                                A(scale)};
    call.reduce<A>(2 * rows, width, 3, codes);
    const int64_t depth = width + (codes.similarity == Similarity::kDistance);
    const Matrix<A> sides[] = {codes.operands, {codes.operands[rows], width + 1}};
    const Matrix<A> scores = call.scratch<A>(rows, rows), facts = call.scratch<A>(4, rows);
    multiply<A>(call, {sides[0], false, sides[1], true, scores, rows, rows, depth});
    const Tensor index = index_groups<PairLossIdError>(call, groups, rows, -1);
    call.map<A>(rows, 1, 8, DescribeRows<A>{read_segments(call, index, rows), facts[2], facts[3]});
    call.reduce<A>(rows, rows, 12,
                   PairSoftmax<A>{scores, facts[2], facts[3], rows, uniform, balanced,
                                  call.flat<A>(upstream, 1), facts});
    std::vector<Tensor> results;
    if (!upstream) {
      A *loss = new_scalar<A>(call, results), *information = new_scalar<A>(call, results);
      call.reduce<A>(2, rows, 1, Means<A>{facts, rows, rows, {loss, information}});
      return results;
    }
    const Matrix<A> grad = call.scratch<A>(rows, depth);
    for (const bool of_keys : {false, true}) {
      if (!(of_keys ? for_keys : for_queries)) continue;
      multiply<A>(call, {scores, of_keys, sides[!of_keys], false, grad, rows, depth, rows});
      const Matrix<A> out = new_matrix<A>(call, results, rows, width);
      call.reduce<A>(rows, width, 4, PairOperandsBackward<A>{codes, of_keys * rows, grad, out});
    }
    return results;
  });
}
GD_OP(pair_loss,
      "(Tensor queries, Tensor keys, Tensor groups, int similarity, float scale, bool uniform,"
      " bool balanced, Tensor? upstream, bool for_queries, bool for_keys) -> Tensor[]");

}  // namespace groupdis
