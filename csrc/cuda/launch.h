// The two launch shapes of every CUDA kernel. A row is run by a team of 1 to 256 threads, a power
// of two, so a block holds many short rows or one long one. `Stream` must be declared first: the
// real one is in kernels.cu, and the tests have one that runs these kernels on the host.
#pragma once

#undef NDEBUG  // a bad id must trip its assert in every build
#include <cassert>

#include "cuda/lanes.h"

namespace groupdis {

constexpr int kBlock = 256, kWarp = 32;

// Merges the values of a team, in a fixed order. Every member of the team must call it.
template <class A, class Merge>
__device__ __forceinline__ A team_merge(A value, int team, const Merge& merge) {
  const int in_warp = team < kWarp ? team : kWarp;
  const unsigned members = (~0u >> (kWarp - in_warp)) << (threadIdx.x % kWarp & -in_warp);
  for (int distance = in_warp / 2; distance > 0; distance /= 2) {
    value = merge(value, __shfl_xor_sync(members, value, distance));
  }
  if (team <= kWarp) return value;
  // A team of several warps is a whole block, so all of the block reaches these barriers.
  __shared__ A of_warps[kBlock / kWarp];
  __syncthreads();  // the previous result has been read
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();  // this one has been written
  value = of_warps[0];
  for (int warp = 1; warp < team / kWarp; ++warp) value = merge(value, of_warps[warp]);
  return value;
}

template <class A>
struct CudaRow {
  using Value = A;
  int64_t index;
  int first, step, team;

  template <class Body>
  GD_FN void each(int64_t width, const Body& body) const {
    for (int64_t column = first; column < width; column += step) body(Lane<A>{column});
  }

  template <class Body>
  GD_FN A sum(int64_t width, const Body& body) const {
    return merged(width, body, 0, [](A a, A b) { return a + b; });
  }

  template <class Body>
  GD_FN A largest(int64_t width, const Body& body) const {
    return merged(width, body, -INFINITY, [](A a, A b) { return at_least(a, b); });
  }

  template <class Body, class Merge>
  GD_FN A merged(int64_t width, const Body& body, A result, const Merge& merge) const {
    each(width, [&](Lane<A> at) { result = merge(result, body(at)); });
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
    result = team_merge(result, team, merge);
#endif
    return result;
  }

  GD_FN bool leads() const { return first == 0; }
  GD_FN void expect(const void*, int64_t) const {}  // other warps hide the wait
};

// Blocks along y share the columns of the same rows.
template <class A, class Kernel>
__global__ void __launch_bounds__(kBlock, 2) run_rows(Kernel kernel, int64_t rows, int team_bits) {
  const int team = 1 << team_bits;
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x >> team_bits) + (threadIdx.x >> team_bits);
  const int first = blockIdx.y * team + (threadIdx.x & (team - 1));
  if (row < rows) kernel(CudaRow<A>{row, first, int(gridDim.y) * team, team});
}

template <class IdError>
struct CheckIds {
  const int64_t* ids;
  int64_t limit;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    IdError::assert_that(uint64_t(ids[row.index]) < uint64_t(limit));
  }
};

class Launcher {
 public:
  static constexpr bool kOnHost = false;

  explicit Launcher(const torch::stable::Tensor& tensor) : stream_(tensor) {}

  // Runs rows [0, rows), each of about `width` columns. Few long rows are split across blocks.
  template <class A, class Kernel>
  void map(int64_t rows, int64_t width, int64_t, const Kernel& kernel) const {
    constexpr int64_t kBlocksToFillDevice = 1024;
    if (rows == 0) return;
    const int bits = team_bits(width);
    const int64_t splits = lesser(ceil_div(width, kBlock), ceil_div(kBlocksToFillDevice, rows));
    launch<A>(rows, bits, kBlock, greater(splits, 1), kernel);
  }

  // The same for a kernel that calls row.sum, whose rows stay within one block.
  template <class A, class Kernel>
  void reduce(int64_t rows, int64_t width, int64_t, const Kernel& kernel) const {
    if (rows == 0) return;
    const int bits = team_bits(width);
    launch<A>(rows, bits, 1 << bits > kWarp ? 1 << bits : kBlock, 1, kernel);
  }

  static void prepare(const torch::stable::Tensor&, int64_t) {}
  static void* spare_room(int64_t) { return nullptr; }

  // A failed assert ends the CUDA context, so the kernels queued behind it never see the bad id.
  template <class IdError>
  void check_ids(const int64_t* ids, int64_t count, int64_t limit) const {
    map<float>(count, 1, 1, CheckIds<IdError>{ids, limit});
  }

 private:
  static int team_bits(int64_t width) {
    int bits = 0;
    while (1 << bits < lesser(width, kBlock)) ++bits;
    return bits;
  }

  template <class A, class Kernel>
  void launch(int64_t rows, int bits, int threads, int64_t splits, const Kernel& kernel) const {
    const int64_t blocks = ceil_div(rows, threads >> bits);
    STD_TORCH_CHECK(blocks <= INT32_MAX, "groupdis: ", rows, " rows are too many for one launch");
    stream_.launch(run_rows<A, Kernel>, dim3(blocks, splits), threads, kernel, rows, bits);
  }

  Stream stream_;
};

// A thread for each result. It serves products over the pairs of a batch, which are small.
template <class A>
struct Multiply {
  MatrixProduct<A> job;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    row.each(job.columns, [&](Lane<A> at) {
      at.store(job.out[i], sum_rows(at, job.depth, [&](int64_t k) {
                 return (job.a_transposed ? job.a[k][i] : job.a[i][k]) *
                        (job.b_transposed ? job.b[at.column][k] : job.b[k][at.column]);
               }));
    });
  }
};

template <class A>
void multiply(const Launcher& launcher, const MatrixProduct<A>& job) {
  launcher.map<A>(job.rows, job.columns, job.depth, Multiply<A>{job});
}

}  // namespace groupdis
