// Runs several kernels in one launch, with a block's barrier where a launch would have been. At the
// sizes of a training batch, most kernels are over in less time than a launch takes.
//
// The kernels wait in a queue, which is the launch's argument. An op lists the types that may be in
// its queue, so that the launch needs no function pointers.
#pragma once

#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include "cuda/rows.h"

namespace groupdis {

// In the queue, it is followed by its kernel.
struct Stage {
  int64_t rows;
  int16_t kind;  // the position of the kernel's type in the op's list
  int16_t team_bits;
  int32_t bytes;  // up to the next stage
};

struct Queue {
  int used = 0;
  alignas(Stage) unsigned char bytes[2048];  // half of what CUDA allows a kernel's arguments
};

template <class A, class Kernel>
__device__ __forceinline__ void run_stage(const Stage& stage) {
  const Kernel& kernel = *reinterpret_cast<const Kernel*>(&stage + 1);
  const int team = 1 << stage.team_bits, member = threadIdx.x & (team - 1);
  const int64_t teams = kMostThreads >> stage.team_bits;
  int64_t row = blockIdx.x * teams + (threadIdx.x >> stage.team_bits);
  for (; row < stage.rows; row += gridDim.x * teams) kernel(CudaRow<A>{row, member, team, team});
}

template <class A, class... Listed>
__global__ void __launch_bounds__(kMostThreads, 1) run_joined(const __grid_constant__ Queue queue) {
  for (int position = 0; position < queue.used;) {
    const Stage& stage = *reinterpret_cast<const Stage*>(queue.bytes + position);
    int kind = 0;
    ((stage.kind == kind++ ? run_stage<A, Listed>(stage) : void()), ...);
    position += stage.bytes;
    __syncthreads();  // the next stage reads what this one wrote
  }
}

// Adds kernels, and those of lists, to `List`, each only once.
template <class List, class... More>
struct Extended {
  using Type = List;
};

template <class... Listed, class New, class... Rest>
struct Extended<Kernels<Listed...>, New, Rest...>
    : Extended<std::conditional_t<std::disjunction_v<std::is_same<Listed, New>...>,
                                  Kernels<Listed...>, Kernels<Listed..., New>>,
               Rest...> {};

template <class... Listed, class... Inner, class... Rest>
struct Extended<Kernels<Listed...>, Kernels<Inner...>, Rest...>
    : Extended<Kernels<Listed...>, Inner..., Rest...> {};

// The host's side of a queue.
class Joiner {
 public:
  template <class A, class... Listed>
  void open(bool by_row, Kernels<Listed...>) {
    by_row_ = by_row;
    kinds_ = {&tag<Listed>...};
    launch_ = [](const Stream& stream, const Queue& queue, unsigned blocks) {
      stream.launch(run_joined<A, Listed...>, dim3(blocks), kMostThreads, queue);
    };
  }

  // Takes a kernel into the queue, unless it is not listed, or is better off with its own launch.
  template <class Kernel>
  bool takes(const Stream& stream, int64_t rows, int64_t width, int64_t cost,
             const Kernel& kernel) {
    static_assert(std::is_trivially_copyable_v<Kernel> && alignof(Kernel) <= alignof(Stage));
    const auto kind = std::find(kinds_.begin(), kinds_.end(), &tag<Kernel>);
    if (kind == kinds_.end()) return false;
    const int bits = by_row_ ? team_bits(kMostThreads, kMostThreads) : team_bits(width, kWarp);
    const int64_t turns = ceil_div(rows, kMostThreads >> bits) * ceil_div(width, 1 << bits);
    if (!by_row_ && (turns - 1) * cost > kLaunchCost) return false;
    const int32_t bytes = sizeof(Stage) + ceil_div(sizeof kernel, alignof(Stage)) * alignof(Stage);
    if (size_t(queue_.used + bytes) > sizeof queue_.bytes) flush(stream);
    Stage* stage = new (queue_.bytes + queue_.used)
        Stage{rows, int16_t(kind - kinds_.begin()), int16_t(bits), bytes};
    new (stage + 1) Kernel(kernel);
    queue_.used += bytes;
    if (by_row_) blocks_ = greater(blocks_, lesser(rows, INT32_MAX));
    return true;
  }

  void flush(const Stream& stream) {
    if (queue_.used == 0) return;
    const Queue full = queue_;
    queue_.used = 0;
    launch_(stream, full, std::exchange(blocks_, 1));
  }

 private:
  // In one block, a thread takes several turns at what a launch would spread over more threads.
  // This many additions in those further turns are taken to last as long as a launch.
  static constexpr int64_t kLaunchCost = 256;

  template <class Kernel>
  static inline char tag;  // its address stands for the type

  bool by_row_ = false;
  std::vector<const char*> kinds_;
  void (*launch_)(const Stream&, const Queue&, unsigned) = nullptr;
  Queue queue_{};
  int64_t blocks_ = 1;
};

}  // namespace groupdis
