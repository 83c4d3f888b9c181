#include <cuda_runtime.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

namespace groupdis {

// Makes a tensor's device current, and launches on PyTorch's current stream for it.
class Stream {
 public:
  explicit Stream(const torch::stable::Tensor& tensor) : guard_(tensor.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &stream_));
  }

  template <class... Arguments>
  void launch(void (*kernel)(Arguments...), dim3 grid, unsigned threads,
              Arguments... arguments) const {
    void* pointers[] = {&arguments...};
    const cudaError_t error =
        cudaLaunchKernel(kernel, grid, dim3(threads), pointers, 0, cudaStream_t(stream_));
    STD_TORCH_CHECK(error == cudaSuccess, "groupdis: CUDA error: ", cudaGetErrorString(error));
  }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};

__global__ void do_nothing() {}

}  // namespace groupdis

// A launch is refused at once if the driver or the card cannot run this library's code.
extern "C" __attribute__((visibility("default"))) int groupdis_probe(int device, void* stream,
                                                                     const char** text) {
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    error = cudaLaunchKernel(groupdis::do_nothing, 1, 1, nullptr, 0, cudaStream_t(stream));
  }
  *text = cudaGetErrorString(error);
  return error;
}

#include "cuda/ops.h"

STABLE_TORCH_LIBRARY_IMPL(groupdis, CUDA, library) { groupdis::implement_ops(library); }
