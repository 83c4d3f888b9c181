#pragma once

#include "math/blend.h"
#include "ops/tensors.h"

namespace groupdis {

// Returns the picture or, given `upstream`, the gradient of `steering`.
inline Tensor blend_warped(const Tensor& base, const Tensor& first, const Tensor& second,
                           const Tensor& steering, double reach, const MaybeTensor& upstream) {
  STD_TORCH_CHECK(base.dim() == 4, "groupdis: wrong shape");
  const int64_t images = base.size(0), channels = base.size(1), count = base.numel();
  const int64_t height = base.size(2), width = base.size(3);
  STD_TORCH_CHECK(height > 1 && width > 1 && height * width <= kMaxWarpPixels,
                  "groupdis: cannot warp images of this size");
  Call call(base);
  return with_wide_type(base, [&](auto type) {
    using A = decltype(type);
    const int64_t planes = channels + Blend<A>::kShiftsAndGates;
    const Tensor out = call.empty<A>({images, upstream ? planes : channels, height, width});
    const Blend<A> kernel{call.flat<A>(base, count),
                          call.flat<A>(first, count),
                          call.flat<A>(second, count),
                          call.flat<A>(steering, images * planes * height * width),
                          channels,
                          int32_t(height),
                          int32_t(width),
                          A(reach),
                          call.flat<A>(upstream, count),
                          static_cast<A*>(out.data_ptr())};
    call.map<A>(images * height, width, 40 * channels, kernel);
    return out;
  });
}
GD_OP(blend_warped,
      "(Tensor base, Tensor first, Tensor second, Tensor steering, float reach, Tensor? upstream)"
      " -> Tensor");

}  // namespace groupdis
