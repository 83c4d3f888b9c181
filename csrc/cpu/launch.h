// Runs a kernel's rows on PyTorch's thread pool.
#pragma once

#include <torch/csrc/stable/ops.h>

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <stdexcept>
#include <string>

#include "cpu/pairs.h"
#include "cpu/threads.h"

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

  template <class Body>
  GD_FN A largest(int64_t width, const Body& body) const {
    constexpr int kWidth = Lanes<A>::kWidth;
    Value most = splat<Value>(-INFINITY);
    for (int64_t column = 0; column < width; column += kWidth) {
      const Lanes<A> at{column, int(lesser(kWidth, width - column))};
      most = choose(at.before(width), at_least(most, body(at)), most);
    }
    A result = most[0];
    for (int i = 1; i < kWidth; ++i) result = at_least(result, A(most[i]));
    return result;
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
    share_range(rows, rows * greater(width, 8) * greater(cost, 1),
                [&](int64_t begin, int64_t end) { run<A>(kernel, begin, end); });
  }

  // The same for a kernel that calls row.sum.
  template <class A, class Kernel>
  void reduce(int64_t rows, int64_t width, int64_t cost, const Kernel& kernel) const {
    map<A>(rows, width, cost, kernel);
  }

  // A launch costs nothing here, so kernels run at once and are never joined.
  template <class T, class... Listed>
  static void join() {}
  template <class A, class... Listed>
  static void join_by_row() {}
  static void flush() {}

  // Writing to memory that malloc has just mapped costs a fault per page, which takes longer than
  // most kernels do. So ask for huge pages under a large result, as NumPy does, and for all at
  // once.
  static void prepare(const torch::stable::Tensor& fresh, int64_t bytes) {
#if defined(MADV_HUGEPAGE) && defined(MADV_POPULATE_WRITE)
    if (bytes < 1 << 19) return;
    static const uintptr_t page = sysconf(_SC_PAGESIZE);
    const uintptr_t address = reinterpret_cast<uintptr_t>(fresh.data_ptr());
    char* first = reinterpret_cast<char*>(ceil_div(address, page) * page);
    const size_t length = (bytes / page - 1) * page;
    unsigned char resident = 1;
    mincore(first + length - page, page, &resident);
    if (resident & 1) return;
    madvise(first, length, MADV_HUGEPAGE);
    // Beyond this, huge pages cover nearly all, and the kernel's threads fault them in in parallel.
    if (bytes < 1 << 25) madvise(first, length, MADV_POPULATE_WRITE);
#endif
  }

  // Making a tensor costs more than a small kernel does, so small scratch space comes from here.
  // It lasts as long as the launcher. Null if there is too little left.
  void* spare_room(int64_t bytes) {
    const int64_t start = used_, size = ceil_div(bytes, 64) * 64;
    if (size > int64_t{sizeof room_} - start) return nullptr;
    used_ += size;
    return room_ + start;
  }

  template <class IdError>
  void check_ids(const int64_t* ids, int64_t count, int64_t limit) const {
    bool outside = false;
    for (int64_t i = 0; i < count; ++i) outside |= uint64_t(ids[i]) >= uint64_t(limit);
    for (int64_t i = 0; outside; ++i) {
      if (uint64_t(ids[i]) < uint64_t(limit)) continue;
      throw std::out_of_range(std::string(IdError::kText) + ": row " + std::to_string(i) + " has " +
                              std::to_string(ids[i]) + ", outside [0, " + std::to_string(limit) +
                              ")");
    }
  }

  // Runs rows on this thread. With a local copy of the kernel, the compiler knows that no store
  // changes its pointers.
  template <class A, class Kernel>
  static __attribute__((noinline)) void run(const Kernel& shared, int64_t begin, int64_t end) {
    const Kernel kernel = shared;
    for (int64_t row = begin; row < end; ++row) kernel(CpuRow<A>{row});
  }

 private:
  alignas(64) char room_[1 << 16];
  int64_t used_ = 0;
};

// The back end's own kernels, for an op to list. Here there are none.
template <class IdError>
using CheckIds = Kernels<>;
template <class A>
using Multiplying = Kernels<>;
template <class T>
using DenseKernels = Kernels<>;

// Runs on the product tile, in products.cpp.
template <class A>
void multiply(const Launcher&, const MatrixProduct<A>& job);

}  // namespace groupdis
