// The CUDA back end, registered for CPU tensors in place of the CPU kernels.
#include "cuda_stand_in.h"
// In the order of csrc/cuda/kernels.cu.
#include "cuda/launch.h"

#ifdef ONLY_LOSSES
#include "ops/losses.h"
#else
#include "cuda/ops.h"
#endif

extern "C" __attribute__((visibility("default"))) int stand_in_launches() {
  return stand_in::launches;
}

STABLE_TORCH_LIBRARY_IMPL(groupdis, CPU, library) { groupdis::implement_ops(library); }
