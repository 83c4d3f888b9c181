// groupdis._C: facts about the build. The ops are in libraries beside it.
#include <pybind11/pybind11.h>

PYBIND11_MODULE(_C, module) {
  module.attr("source_hash") = GD_SOURCE_HASH;
  module.attr("cuda_architectures") = GD_CUDA_ARCHITECTURES;
  module.attr("why_no_cuda") = GD_WHY_NO_CUDA;
#ifdef __x86_64__
  module.attr("bfloat16_instructions") = bool(__builtin_cpu_supports("avx512bf16"));
#else
  module.attr("bfloat16_instructions") = false;
#endif
}
