#pragma once

#include "math/images.h"
#include "ops/tensors.h"

namespace groupdis {

GD_ID_ERROR(GatherImagesIdError, "groupdis.gather_images: index out of range");

inline void gather_images_(const Tensor& out, const Tensor& images, const Tensor& index,
                           const MaybeTensor& maps, const MaybeTensor& colors, bool repeats_edge) {
  STD_TORCH_CHECK(out.dim() == 4 && images.dim() == 4 && out.is_contiguous(),
                  "groupdis: wrong shape or layout");
  const int64_t count = out.size(0), channels = images.size(1), out_channels = out.size(1);
  const int64_t height = images.size(2), width = images.size(3), pixels = height * width;
  STD_TORCH_CHECK((channels == out_channels || channels == 1) && pixels <= INT32_MAX,
                  "groupdis: wrong shape");
  STD_TORCH_CHECK(!maps || (height > 1 && width > 1 && pixels <= kMaxWarpPixels),
                  "groupdis: cannot warp images of this size");
  Call call(out);
  const int64_t* rows = call.flat<int64_t>(index, count);
  call.check_ids<GatherImagesIdError>(rows, count, images.size(0));
  with_float_type(out, [&](auto type) {
    using T = decltype(type);
    const Batch<T> batch{call.flat<uint8_t>(images, images.numel()),
                         rows,
                         call.flat<float>(colors, count * out_channels),
                         call.dense<T>(out, count * out_channels * pixels),
                         channels,
                         out_channels,
                         int32_t(height),
                         int32_t(width)};
    if (maps) {
      const WarpImages<T> kernel{batch, call.flat<float>(maps, count * 6), repeats_edge};
      call.map<Acc<T>>(count, pixels, 16 * channels, kernel);
    } else {
      call.map<Acc<T>>(count, pixels, 2 * out_channels, GatherImages<T>{batch});
    }
  });
}
GD_OP(gather_images_,
      "(Tensor(a!) out, Tensor images, Tensor index, Tensor? maps, Tensor? colors,"
      " bool repeats_edge) -> ()");

}  // namespace groupdis
