// The CUDA back end, registered for CPU tensors in place of the CPU kernels.
#include "cuda_stand_in.h"
// In the order of csrc/cuda/kernels.cu.
#include "cuda/launch.h"

#ifdef ONLY_LOSSES
#include "ops/losses.h"
STABLE_TORCH_LIBRARY_IMPL(groupdis, CPU, library) {
  library.impl("adversarial_loss", TORCH_BOX(&groupdis::adversarial_loss));
}
#else
#include "cuda/register.h"
STABLE_TORCH_LIBRARY_IMPL(groupdis, CPU, library) { groupdis::register_cuda_ops(library); }
#endif
