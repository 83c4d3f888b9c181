// Shares tasks over PyTorch's thread pool. No result depends on which thread runs which task.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <vector>

#include "math/core.h"

namespace groupdis {

// Waking the pool takes about as long as this many additions, data moved between cores included.
constexpr int64_t kWorthSharing = 1 << 16;

// Keeps account of what sharing has lately gained. The pool ends a job only when every thread has
// turned up, so a thread that another program keeps off its core stalls all others. Once such
// stalls have cost more than sharing gained, the caller works alone for a while.
class Ledger {
 public:
  static double now() {
    const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
    return std::chrono::duration<double>(elapsed).count();
  }

  bool favours_sharing(double time) const { return time >= alone_until_; }

  void enter(double seconds_gained, double time) {
    balance_ = at_most(balance_ + seconds_gained, kMostSaved);
    if (balance_ == kMostSaved) rest_ = kShortestRest;
    if (balance_ >= -kMostOwed) return;
    alone_until_ = time + rest_;
    rest_ = at_most(2 * rest_, kLongestRest);
    balance_ = 0;
  }

 private:
  // In seconds. A scheduler's time slice is a few milliseconds.
  static constexpr double kMostSaved = 8e-3, kMostOwed = 2e-3;
  static constexpr double kShortestRest = 10e-3, kLongestRest = 0.5;
  double balance_ = kMostSaved, rest_ = kShortestRest, alone_until_ = 0;
};

inline thread_local Ledger ledger;
inline thread_local bool in_task = false;

// How many threads `share` may use for `tasks` that cost `work` additions in all.
inline int64_t threads_for(int64_t tasks, int64_t work) {
  if (tasks < 2 || work < kWorthSharing || in_task) return 1;
  return lesser(lesser(tasks, 2 * work / kWorthSharing), torch::stable::get_num_threads());
}

using Task = void (*)(const void* body, int64_t task, int64_t thread);

// Each thread starts on its own run of tasks, so that data tends to stay in one core's cache from
// op to op, and then helps the others with theirs.
inline void share_tasks(int64_t tasks, int64_t threads, Task run, const void* body) {
  struct alignas(64) Queue {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Queue> queues(threads);
  for (int64_t i = 0; i < threads; ++i) {
    queues[i].next = tasks * i / threads;
    queues[i].end = tasks * (i + 1) / threads;
  }
  std::vector<double> pace(threads, INFINITY);  // each thread's seconds per task
  const double start = Ledger::now();
  torch::stable::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) {
    const double joined = Ledger::now();
    int64_t done = 0;
    in_task = true;
    for (int64_t i = 0; i < threads; ++i) {
      Queue& queue = queues[(thread + i) % threads];
      for (int64_t task; (task = queue.next++) < queue.end; ++done) run(body, task, thread);
    }
    in_task = false;
    if (done) pace[thread] = (Ledger::now() - joined) / done;
  });
  const double end = Ledger::now();
  ledger.enter(tasks * *std::min_element(pace.begin(), pace.end()) - (end - start), end);
}

// Calls body(task, thread) for each task, with `thread` below `threads`. It must not throw.
template <class Body>
void share(int64_t tasks, int64_t threads, const Body& body) {
  if (threads < 2 || !ledger.favours_sharing(Ledger::now())) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const Task run = [](const void* erased, int64_t task, int64_t thread) {
    (*static_cast<const Body*>(erased))(task, thread);
  };
  share_tasks(tasks, threads, run, &body);
}

// Calls body(begin, end) on runs that cover `count` items, which cost `work` additions in all.
template <class Body>
void share_range(int64_t count, int64_t work, const Body& body) {
  const int64_t threads = threads_for(count, work);
  const int64_t runs = threads == 1 ? 1 : lesser(count, 4 * threads);
  share(runs, threads,
        [&](int64_t run, int64_t) { body(count * run / runs, count * (run + 1) / runs); });
}

}  // namespace groupdis
