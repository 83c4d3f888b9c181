// Just enough of CUDA to run the real kernels and their launch code on the host.
//
// Each thread of a block is a fiber that runs until it returns or waits at a barrier or a shuffle.
// Warps take turns in forward, reverse or shuffled order, and each runs as far as it can, which is
// the schedule most likely to expose a missing barrier. Blocks are run in those orders too.
#pragma once

#include <sanitizer/common_interface_defs.h>
#include <torch/csrc/stable/tensor.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace stand_in {

enum class Waits { kNothing, kShuffle, kBarrier, kEnded };

using Context = void* [5];  // as __builtin_setjmp fills it

struct Fiber {
  static constexpr size_t kStackBytes = 1 << 15;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  Context context;
  bool made = false;
  Waits waits = Waits::kEnded;
  unsigned mask, distance;
  double sent, received;
};

inline Fiber fibers[1024];
inline Context scheduler;
inline const void* scheduler_stack;
inline size_t scheduler_stack_bytes;
inline std::function<void()> thread_body;
inline int launches = 0;

inline void require(bool holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "CUDA stand-in: %s\n", otherwise);
  abort();
}

#define STAND_IN_SWITCH __attribute__((noinline, no_sanitize_address)) inline

STAND_IN_SWITCH void jump(Context to) { __builtin_longjmp(to, 1); }

// Goes on at `to`, or at `start` if that is given. swapcontext would make system calls, which
// would take most of the tests' time. AddressSanitizer has to be told of each change of stack.
STAND_IN_SWITCH void swap(Context from, Context to, const ucontext_t* start = nullptr) {
  if (__builtin_setjmp(from)) return;
  if (start) setcontext(start);
  jump(to);
}

inline void wait_for(Waits what) {
  Fiber& self = fibers[threadIdx.x];
  self.waits = what;
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack, scheduler_stack_bytes);
  swap(self.context, scheduler);
  __sanitizer_finish_switch_fiber(fake_stack, &scheduler_stack, &scheduler_stack_bytes);
}

inline void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  for (;; wait_for(Waits::kEnded)) thread_body();
}

inline void resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  static ucontext_t start;
  const bool made = std::exchange(fiber.made, true);
  if (!made) {
    getcontext(&start);
    start.uc_stack = {fiber.stack.data(), 0, Fiber::kStackBytes};
    makecontext(&start, fiber_main, 0);
  }
  threadIdx.x = thread;
  void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, fiber.stack.data(), Fiber::kStackBytes);
  swap(scheduler, fiber.context, made ? nullptr : &start);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

inline std::vector<unsigned> ordered(unsigned count) {
  static const std::string order = getenv("GROUPDIS_THREAD_ORDER");
  static std::mt19937 random;
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == "reverse") std::reverse(numbers.begin(), numbers.end());
  if (order == "shuffled") std::shuffle(numbers.begin(), numbers.end(), random);
  return numbers;
}

// Runs a warp until each of its threads has ended or is at a barrier.
inline void run_warp(unsigned warp) {
  Fiber* lanes = fibers + 32 * warp;
  for (bool shuffled = true; shuffled;) {
    for (unsigned lane : ordered(32)) {
      if (lanes[lane].waits == Waits::kNothing) resume(32 * warp + lane);
    }
    unsigned waiting = 0;
    for (unsigned lane = 0; lane < 32; ++lane) {
      waiting |= unsigned(lanes[lane].waits == Waits::kShuffle) << lane;
    }
    for (unsigned lane = 0; lane < 32; ++lane) {
      if (!(waiting >> lane & 1)) continue;
      Fiber &self = lanes[lane], &other = lanes[lane ^ self.distance];
      require((self.mask & ~waiting) == 0, "a thread in a shuffle's mask never reached it");
      require(
          self.mask >> lane & self.mask >> (lane ^ self.distance) & 1 && self.mask == other.mask,
          "a shuffle reads outside its mask");
      self.received = other.sent;
      self.waits = Waits::kNothing;
    }
    shuffled = waiting != 0;
  }
}

inline void run_block() {
  const auto count = [](Waits what) {
    return std::count_if(fibers, fibers + blockDim.x, [&](auto& f) { return f.waits == what; });
  };
  do {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].waits = Waits::kNothing;
    for (unsigned warp : ordered(blockDim.x / 32)) run_warp(warp);
    require(!count(Waits::kBarrier) || !count(Waits::kEnded), "a barrier that not all reach");
  } while (count(Waits::kBarrier));
}

}  // namespace stand_in

inline void __syncthreads() { stand_in::wait_for(stand_in::Waits::kBarrier); }

template <class A>
A __shfl_xor_sync(unsigned mask, A value, int distance) {
  stand_in::Fiber& self = stand_in::fibers[threadIdx.x];
  self.mask = mask, self.distance = distance, self.sent = value;
  stand_in::wait_for(stand_in::Waits::kShuffle);
  return A(self.received);
}

namespace groupdis {

struct Stream {
  explicit Stream(const torch::stable::Tensor&) {}

  template <class... Arguments>
  void launch(void (*kernel)(Arguments...), dim3 grid, unsigned threads,
              Arguments... arguments) const {
    static_assert((sizeof(Arguments) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
    stand_in::require(grid.x > 0 && grid.y > 0 && grid.y < 65536 && threads > 0 &&
                          threads <= 1024 && threads % 32 == 0,
                      "an invalid launch shape");
    ++stand_in::launches;
    gridDim = grid, blockDim = threads;
    stand_in::thread_body = [&] { kernel(arguments...); };
    for (unsigned block : stand_in::ordered(grid.x * grid.y)) {
      blockIdx = {block % grid.x, block / grid.x};
      stand_in::run_block();
    }
  }
};

}  // namespace groupdis
