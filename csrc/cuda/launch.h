// How kernels are launched on CUDA. A row is run by a team of 1 to 256 threads, so a block holds
// many short rows or one long one. `Stream` must be declared first: the real one is in kernels.cu,
// and the tests have one that runs these kernels on the host.
#pragma once

#undef NDEBUG  // a bad id must trip its assert in every build
#include <cassert>

#include "cuda/joined.h"

namespace groupdis {

constexpr int kBlock = 256;

// Blocks along y share the columns of the same rows.
template <class A, int kPack, class Kernel>
__global__ void __launch_bounds__(kBlock, 2)
    run_rows(const __grid_constant__ Kernel kernel, int64_t rows, int bits, bool packed) {
  const int team = 1 << bits;
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x >> bits) + (threadIdx.x >> bits);
  const int first = blockIdx.y * team + (threadIdx.x & (team - 1));
  if (row < rows) kernel(CudaRow<A, kPack>{row, first, int(gridDim.y) * team, team, packed});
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

template <class Kernel>
auto packing_of(const Kernel& kernel, int) -> decltype(kernel.packing()) {
  return kernel.packing();
}

template <class Kernel>
Packing<1> packing_of(const Kernel&, ...) {
  return {};
}

class Launcher {
 public:
  static constexpr bool kOnHost = false;

  explicit Launcher(const torch::stable::Tensor& tensor) : stream_(tensor) {}

  // Runs rows [0, rows), each of about `width` columns. Few long rows are split across blocks.
  template <class A, class Kernel>
  void map(int64_t rows, int64_t width, int64_t cost, const Kernel& kernel) const {
    launch<A>(rows, width, cost, true, kernel);
  }

  // The same for a kernel that calls row.sum, whose rows stay within one block.
  template <class A, class Kernel>
  void reduce(int64_t rows, int64_t width, int64_t cost, const Kernel& kernel) const {
    launch<A>(rows, width, cost, false, kernel);
  }

  // From here on, kernels of the listed types run in turn in one block, if they are small. To spare
  // the build, that is only where T is float, the type of all codes in training.
  template <class T, class... Listed>
  void join() {
    if constexpr (std::is_same_v<T, float>) {
      joiner_.open<T>(false, typename Extended<Kernels<>, Listed...>::Type{});
    }
  }

  // The same with a block for each row, at any size. A row may read only what that row wrote.
  template <class A, class... Listed>
  void join_by_row() {
    joiner_.open<A>(true, typename Extended<Kernels<>, Listed...>::Type{});
  }

  // Runs a kernel that needs all of a block for each row. It must have been joined by row.
  template <class Kernel>
  void by_blocks(int64_t rows, const Kernel& kernel) const {
    STD_TORCH_CHECK(joiner_.takes(stream_, rows, 1, 1, kernel), "groupdis: an unlisted kernel");
  }

  // Launches a kernel that is written for CUDA alone.
  template <class Job>
  void run(void (*kernel)(Job), dim3 grid, unsigned threads, const Job& job) const {
    flush();
    stream_.launch(kernel, grid, threads, job);
  }

  // Launches the kernels that are waiting.
  void flush() const { joiner_.flush(stream_); }

  // A kernel that waits must find its memory still there.
  void prepare(const torch::stable::Tensor& fresh, int64_t) const { made_.push_back(fresh); }
  static void* spare_room(int64_t) { return nullptr; }

  // A failed assert ends the CUDA context, so the kernels queued behind it never see the bad id.
  template <class IdError>
  void check_ids(const int64_t* ids, int64_t count, int64_t limit) const {
    map<float>(count, 1, 1, CheckIds<IdError>{ids, limit});
  }

 private:
  template <class A, class Kernel>
  void launch(int64_t rows, int64_t width, int64_t cost, bool splits, const Kernel& kernel) const {
    constexpr int64_t kBlocksToFillDevice = 1024;
    if (rows == 0 || joiner_.takes(stream_, rows, width, cost, kernel)) return;
    flush();
    const auto packing = packing_of(kernel, 0);
    constexpr int kPack = decltype(packing)::kColumns;
    const bool packed = packing.aligned && width >= kPack;
    const int64_t places = packed ? width / kPack : width;
    const int bits = team_bits(places, kBlock);
    const int threads = !splits && 1 << bits > kWarp ? 1 << bits : kBlock;
    const int64_t blocks = ceil_div(rows, threads >> bits);
    const int64_t parts = lesser(ceil_div(places, kBlock), ceil_div(kBlocksToFillDevice, rows));
    STD_TORCH_CHECK(blocks <= INT32_MAX, "groupdis: ", rows, " rows are too many for one launch");
    stream_.launch(run_rows<A, kPack, Kernel>, dim3(blocks, splits ? greater(parts, 1) : 1),
                   threads, kernel, rows, bits, packed);
  }

  Stream stream_;
  mutable Joiner joiner_;
  mutable std::vector<torch::stable::Tensor> made_;
};

}  // namespace groupdis
