// The ops that run on the product tile. Each instruction set's library links this to kernels.cpp.
#include "cpu/convolutions.h"
#include "cpu/dense.h"

namespace groupdis {

// Calls body(T{}) with the tensor's element type, if the tile can multiply that.
template <class Body>
auto with_product_type(const Tensor& tensor, const Body& body) {
#ifdef __AVX512BF16__
  if (holds<BFloat16>(tensor) && __builtin_cpu_supports("avx512bf16")) {
    return body(NativeBFloat16{});
  }
#endif
  return with_wide_type(tensor, body);
}

template <class A>
void multiply(const Launcher&, const MatrixProduct<A>& job) {
  share_product(Product<A>{job.a, job.a_transposed, job.b, job.b_transposed, job.rows, job.columns,
                           job.depth},
                StoreSums<A>{job.out});
}

template void multiply(const Launcher&, const MatrixProduct<float>&);
template void multiply(const Launcher&, const MatrixProduct<double>&);

}  // namespace groupdis

// These may include no other header with a GD_OP, since kernels.cpp already defines those ops.
#include "ops/stacks/convolutions.h"
#include "ops/stacks/dense.h"

STABLE_TORCH_LIBRARY_FRAGMENT(groupdis, library) { groupdis::define_ops(library); }
STABLE_TORCH_LIBRARY_IMPL(groupdis, CPU, library) { groupdis::implement_ops(library); }
