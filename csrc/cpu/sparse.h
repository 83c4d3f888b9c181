// Products that skip the zeros of their first operand. ReLU and dropout leave mostly zeros, both in
// what a layer is given and in the gradient that comes back to it.
#pragma once

#include "cpu/panels.h"
#include "cpu/threads.h"

namespace groupdis {

using Marks = uint64_t;  // for a run of a row, a bit for each value that is not zero
constexpr int64_t kRunLength = 64;

// Columns that share one pass over `a`: a panel of the widest registers, or several of others.
constexpr int kStripBytes = 256;

template <class A>
struct SparseOperand {
  static constexpr int kStripVectors = kStripBytes / kVectorBytes;
  static constexpr int64_t kStripWidth = kStripBytes / sizeof(A);

  // Value (i, k) is at data[i * row_step + k * step]. One of the two steps is 1.
  const A* data;
  int64_t row_step, step, rows, depth;
  Matrix<Marks> marks = {};  // (runs, rows)

  // Says whether skipping beats the tile, by a sample that is spread over rows and columns.
  bool is_sparse() const {
    // Each multiply-add needs a load of its own, and only AVX2 has been seen to keep up with that.
    constexpr double kDensest = kVectorBytes == 32 ? 0.6 : 0.3;
    constexpr int64_t kSample = 256, kScatter = 159;
    int64_t found = 0;
    for (int64_t n = 0; n < kSample; ++n) {
      found += *at(n * rows / kSample, n * kScatter % kSample * depth / kSample) != 0;
    }
    return found <= kDensest * kSample;
  }

  void mark() const {
    share_range(ceil_div(depth, kRunLength), rows * depth, [&](int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        const int64_t first = run * kRunLength, count = lesser(kRunLength, depth - first);
        step == 1 ? mark_along(first, count, marks[run]) : mark_across(first, count, marks[run]);
      }
    });
  }

  // Writes `count` rows, from `first` on, of the product with the strip whose first value is b[0].
  __attribute__((noinline)) void times(Matrix<const A> b, bool b_transposed, int64_t first,
                                       int64_t count, Sums<A>* sums) const {
    alignas(64) Sums<A> panel[kRunLength * kStripVectors];
    std::fill_n(sums, count * kStripVectors, Sums<A>{});
    for (int64_t k = 0; k < depth; k += kRunLength) {
      const int64_t length = lesser(kRunLength, depth - k), next = k + length;
      if (b_transposed) {
        pack_columns<A>({b[0] + k, b.stride}, length, kStripWidth, panel);
      } else {
        pack_rows<A>([&](int64_t i) { return b[k + i]; }, length, kStripWidth, panel);
      }
      // Zero times infinity or NaN is NaN, so beside those no zero may be skipped.
      const Marks kept = is_finite(panel, length) ? 0 : ~Marks{} >> (kRunLength - length);
      const Marks* own = marks[k / kRunLength] + first;
      for (int64_t i = 0; i < count; ++i) {
        // The next panel's values come from memory meanwhile, and so do a later row's.
        if (b_transposed && i < kStripWidth && next < depth) fetch<kRunLength, 2>(b[i] + next);
        if (!b_transposed && i < lesser(kRunLength, depth - next))
          fetch<kStripWidth, 2>(b[next + i]);
        if (step == 1 && i + 2 < count) fetch<kRunLength, 3>(at(first + i + 2, k));
        add_marked(own[i] | kept, at(first + i, k), step, panel, sums + i * kStripVectors);
      }
    }
  }

 private:
  static constexpr int kSums = kStripVectors < 8 ? kStripVectors : 8;  // under way at once

  const A* at(int64_t row, int64_t k) const { return data + row * row_step + k * step; }

  template <int64_t kCount, int kNearness>
  static GD_FN void fetch(const A* values) {
    for (size_t byte = 0; byte <= kCount * sizeof(A); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(values) + byte, 0, kNearness);
    }
  }

  static GD_FN void add_marked(Marks marks, const A* a, int64_t step, const Sums<A>* panel,
                               Sums<A>* sums) {
    for (int first = 0; first < kStripVectors; first += kSums) {
      Sums<A> own[kSums] = {};
      for (Marks left = marks; left; left &= left - 1) {
        const int64_t k = __builtin_ctzll(left);
        const Sums<A> value = splat<Sums<A>>(a[k * step]), *b = panel + k * kStripVectors + first;
        asm("" : "+r"(b));  // or each load gets an address of its own to compute
        GD_UNROLL(8)
        for (int v = 0; v < kSums; ++v) own[v] += value * b[v];
      }
      GD_UNROLL(8)
      for (int v = 0; v < kSums; ++v) sums[first + v] += own[v];
    }
  }

  static bool is_finite(const Sums<A>* panel, int64_t length) {
    Sums<A> zeros[kSums] = {};
    for (int64_t i = 0; i < length * kStripVectors; i += kSums) {
      GD_UNROLL(8)
      for (int v = 0; v < kSums; ++v) zeros[v] += panel[i + v] * A(0);
    }
    for (int v = 1; v < kSums; ++v) zeros[0] += zeros[v];
    return Lanes<A>::total(zeros[0]) == 0;
  }

  // Both read the values in the order in which they lie.
  void mark_along(int64_t first, int64_t count, Marks* __restrict found) const {
    for (int64_t i = 0; i < rows; ++i) {
      const A* values = at(i, first);
      uint8_t bytes[kRunLength] = {};
      for (int64_t k = 0; k < count; ++k) bytes[k] = values[k] != 0;
      found[i] = 0;
      for (int k = 0; k < kRunLength; k += 8) {
        Marks eight;
        memcpy(&eight, bytes + k, sizeof eight);
        found[i] |= eight * 0x0102040810204080 >> 56 << k;  // gathers the lowest bit of each byte
      }
    }
  }

  void mark_across(int64_t first, int64_t count, Marks* __restrict found) const {
    std::fill_n(found, rows, 0);
    for (int64_t k = 0; k < count; ++k) {
      const A* values = at(0, first + k);
      for (int64_t i = 0; i < rows; ++i) found[i] |= Marks(values[i] != 0) << k;
    }
  }
};

}  // namespace groupdis
