// The ops that have CUDA kernels. `Stream` must be declared first.
#pragma once

#include "cuda/dense.h"
// The ops are written against whichever back end precedes them.
#include "ops/dense.h"
#include "ops/register.h"

namespace groupdis {

template <class Library>
void register_cuda_ops(Library& library) {
  register_ops(library);
  GD_REGISTER(dense_layers);
  GD_REGISTER(dense_layers_backward);
}

}  // namespace groupdis
