// Runs a kernel's rows on PyTorch's thread pool.
#pragma once

#include <torch/csrc/stable/ops.h>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <atomic>
#include <stdexcept>
#include <string>

#include "cpu/pairs.h"
#include "ops/callers.h"

namespace groupdis {

template <class A>
struct CpuRow {
  using Value = Vector<A>;
  int64_t index;

  template <class Body>
  GD_FN void each(int64_t width, const Body& body) const {
    constexpr int kWidth = Lanes<A>::kWidth;
    int64_t column = 0;
    for (; column + 2 * kWidth <= width; column += 2 * kWidth) {
      body(PairedLanes<A>{{column, kWidth}, {column + kWidth, kWidth}});
    }
    for (; column < width; column += kWidth) {
      body(Lanes<A>{column, int(lesser(kWidth, width - column))});
    }
  }

  template <class Body>
  GD_FN A sum(int64_t width, const Body& body) const {
    Value total{};
    each(width, [&](auto at) GD_LAMBDA {
      const auto terms = at.masked(body(at));
      if constexpr (std::is_same_v<decltype(at), Lanes<A>>) {
        total += terms;
      } else {
        total += terms.low + terms.high;
      }
    });
    return Lanes<A>::total(total);
  }

  GD_FN bool leads() const { return true; }

  // The first 128 bytes; the hardware follows a longer row by itself.
  template <class T>
  GD_FN void expect(const T* row, int64_t width) const {
    const int64_t last = lesser(width * sizeof(T), 128) - 1;
    const char* bytes = reinterpret_cast<const char*>(row);
    __builtin_prefetch(bytes);
    __builtin_prefetch(bytes + last / 2);
    __builtin_prefetch(bytes + last);
  }
};

class Launcher {
 public:
  static constexpr bool kOnHost = true;

  explicit Launcher(const torch::stable::Tensor&) {}

  // Runs rows [0, rows), each of about `width` columns that cost about `cost` additions apiece.
  template <class A, class Kernel>
  void map(int64_t rows, int64_t width, int64_t cost, const Kernel& kernel) const {
    // Waking the pool takes as long as about this many additions.
    constexpr int64_t kWorthSharing = 1 << 16;
    const int64_t pieces = lesser(rows, rows * greater(width, 8) * cost / (kWorthSharing / 2));
    const int64_t threads = pieces < 2 ? 1 : lesser(pieces, torch::stable::get_num_threads());
    if (threads == 1) return run<A>(kernel, 0, rows);
    // Threads take runs of rows as they become free, since groups make rows unequal.
    const int64_t step = ceil_div(rows, lesser(pieces, threads * 8));
    std::atomic<int64_t> next{0};
    torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
      for (int64_t begin; (begin = next.fetch_add(step, std::memory_order_relaxed)) < rows;) {
        run<A>(kernel, begin, lesser(rows, begin + step));
      }
    });
  }

  // The same for a kernel that calls row.sum.
  template <class A, class Kernel>
  void reduce(int64_t rows, int64_t width, int64_t cost, const Kernel& kernel) const {
    map<A>(rows, width, cost, kernel);
  }

  // Writing to fresh memory costs a fault per page, which takes longer than most kernels do. So,
  // like NumPy, ask for huge pages under a large result.
  static void prepare(const torch::stable::Tensor& fresh, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    constexpr uintptr_t kPage = 4096;
    if (bytes < 2 << 20) return;
    const uintptr_t start = reinterpret_cast<uintptr_t>(fresh.data_ptr());
    madvise(reinterpret_cast<void*>(start / kPage * kPage), bytes + start % kPage, MADV_HUGEPAGE);
#endif
  }

  void check_ids(const int64_t* ids, int64_t count, int64_t limit, Caller caller) const {
    bool outside = false;
    for (int64_t i = 0; i < count; ++i) outside |= uint64_t(ids[i]) >= uint64_t(limit);
    for (int64_t i = 0; outside; ++i) {
      if (uint64_t(ids[i]) < uint64_t(limit)) continue;
      throw std::out_of_range(std::string(describe(caller)) + ": row " + std::to_string(i) +
                              " has " + std::to_string(ids[i]) + ", outside [0, " +
                              std::to_string(limit) + ")");
    }
  }

 private:
  // With a local copy of the kernel, the compiler knows that no store changes its pointers.
  template <class A, class Kernel>
  static __attribute__((noinline)) void run(const Kernel& shared, int64_t begin, int64_t end) {
    const Kernel kernel = shared;
    for (int64_t row = begin; row < end; ++row) kernel(CpuRow<A>{row});
  }
};

}  // namespace groupdis
