#pragma once

#include "math/likeness.h"
#include "ops/losses.h"
#include "ops/tensors.h"

namespace groupdis {

// Returns the loss and then, if `with_grad`, its gradient in `made` times `upstream`.
inline std::vector<Tensor> likeness_loss(const Tensor& made, const Tensor& wanted,
                                         const MaybeTensor& upstream, bool with_grad) {
  STD_TORCH_CHECK(made.dim() == 4 && made.numel() > 0 && made.sizes().equals(wanted.sizes()),
                  "groupdis: wrong shape");
  Call call(made);
  return with_wide_type(made, [&](auto type) {
    using A = decltype(type);
    const int64_t count = made.numel(), height = made.size(2), width = made.size(3);
    const int64_t down = lesser(height, kLikenessWindow), across = lesser(width, kLikenessWindow);
    const int64_t lines = count / width, cost = down * across;
    const int64_t windows = lines / height * (height - down + 1) * (width - across + 1);
    const Likeness<A> job{call.flat<A>(made, count),
                          call.flat<A>(wanted, count),
                          height,
                          width,
                          down,
                          across,
                          1 / A(windows),
                          1 / A(count),
                          call.scratch<A>(with_grad ? 3 : 0, (lines + down) * width)};
    std::vector<Tensor> results{call.empty<A>({})};
    A* of_lines = call.scratch<A>(1, lines).data;
    call.reduce<A>(lines + down, width, 5 * cost, CompareWindows<A>{job, of_lines});
    sum_into<A>(call, results[0], lines, 1,
                [&](A* partial) { return SumFlatRows<A>{of_lines, lines, partial}; });
    if (with_grad) {
      A* grad = static_cast<A*>(results.emplace_back(call.empty<A>(made.sizes())).data_ptr());
      call.map<A>(lines, width, 3 * cost,
                  LikenessGradient<A>{job, call.flat<A>(upstream, 1), grad});
    }
    return results;
  });
}
GD_OP(likeness_loss, "(Tensor made, Tensor wanted, Tensor? upstream, bool with_grad) -> Tensor[]");

}  // namespace groupdis
