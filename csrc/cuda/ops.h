// The ops that have CUDA kernels. `Stream` must be declared first.
#pragma once

#include "cuda/convolutions.h"
#include "cuda/dense.h"
#include "cuda/product.h"
// The ops are written against whichever back end precedes them.
#include "op_headers.h"
#include "ops/stacks/convolutions.h"
#include "ops/stacks/dense.h"
