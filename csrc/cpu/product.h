// The product of two matrices on the tile, in blocks that fit the caches.
#pragma once

#include <algorithm>

#include "cpu/launch.h"
#include "cpu/sparse.h"

namespace groupdis {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

// In additions, as `threads_for` counts. The tile does this many multiply-adds in the time of one.
inline int64_t product_work(int64_t multiply_adds) { return multiply_adds / 48; }

template <class T>
struct Product {
  using A = Acc<T>;
  // Rows that share one packing of a panel, and too few rows to be worth a packing.
  static constexpr int64_t kBlockRows = 16 * kWholeTiles, kFewRows = 2;
  static constexpr int64_t kStripWidth = SparseOperand<A>::kStripWidth;
  static constexpr int64_t kBlockValues = kBlockDepth * kPerWord<T>;

  // A transposed `a` holds words: its row k has word k of each row of the product.
  Matrix<const T> a;
  bool a_transposed;
  Matrix<const T> b;
  bool b_transposed;
  int64_t rows, columns, depth;
  SparseOperand<A> sparse = {};  // `a`, if its zeros are to be skipped

  // The same product, which skips the zeros of `a` if that pays. `a` must have its values by now.
  template <class Scratch>
  Product skipping_zeros(Scratch& call) const {
    Product same = *this;
    if constexpr (kPerWord<T> == 1) {
      SparseOperand<A> own{a[0], a.stride, 1, rows, depth};
      if (a_transposed) std::swap(own.row_step, own.step);
      if (rows > kFewRows && columns >= 4 * kStripWidth && depth > 0 && own.is_sparse()) {
        const auto room = call.template scratch<int64_t>(ceil_div(depth, kRunLength), rows);
        own.marks = {reinterpret_cast<Marks*>(room[0]), rows};
        own.mark();
        same.sparse = own;
      }
    }
    return same;
  }

  int64_t strips() const { return ceil_div(columns, kStripWidth); }
  int64_t blocks() const { return ceil_div(rows, kBlockRows) * strips(); }
  int64_t work() const { return product_work(greater(rows, 8) * columns * depth); }

  // Calls finish(row, first column, at, sums) on all of one block. `at` counts from that column.
  template <class Finish>
  void run_block(int64_t block, const Finish& finish) const {
    const int64_t runs = ceil_div(rows, kBlockRows);
    const int64_t size = ceil_div(rows, runs * kWholeTiles) * kWholeTiles;
    const int64_t first = block / strips() * size;
    run({first, lesser(rows, first + size)}, block % strips(), finish);
  }

  // The same for at most kBlockRows rows of one strip.
  template <class Finish>
  void run(Range range, int64_t strip, const Finish& finish) const {
    const int64_t column = strip * kStripWidth;
    const int64_t width = lesser(kStripWidth, columns - column);
    const auto hand_over = [&](int64_t first, int64_t count, const A* sums) {
      const Finish own = finish;  // which no store can change
      for (int64_t i = 0; i < count; ++i) {
        CpuRow<A>{}.each(width, [&](auto at) GD_LAMBDA {
          own(first + i, column, at, at.load(sums + i * kStripWidth));
        });
      }
    };
    const Receiver receiver = [](const void* erased, int64_t first, int64_t count, const A* sums) {
      (*static_cast<decltype(&hand_over)>(erased))(first, count, sums);
    };
    if (rows <= kFewRows && b_transposed && !a_transposed) {
      return by_dot_products(range, column, width, receiver, &hand_over);
    }
    if constexpr (kPerWord<T> == 1) {
      if (sparse.data) return by_marks(range, column, width, receiver, &hand_over);
    }
    by_tiles(range, column, width, receiver, &hand_over);
  }

 private:
  // Takes the finished sums of `count` rows, which lie kStripWidth apart.
  using Receiver = void (*)(const void* erased, int64_t first, int64_t count, const A* sums);

  __attribute__((noinline)) void by_tiles(Range range, int64_t column, int64_t width,
                                          Receiver receive, const void* erased) const {
    constexpr int64_t kVectors = kStripWidth / kLanes<T>, kPanel = kPanelWidth<T>;
    Sums<T> panels[kVectors / kTileVectors][kBlockDepth * kTileVectors];
    Sums<T> storage[kBlockRows * kVectors];
    static const Strided<kWholeTiles> sum_rows(kStripWidth), padded_rows(kBlockValues);
    static const Strided<2 * kTileVectors> halves(kLanes<T> / 2);
    const Strided<kWholeTiles> a_rows(a_transposed ? kPerWord<T> : a.stride);
    const Strided<kBlockDepth> a_steps(a_transposed ? a.stride : kPerWord<T>);
    for (int64_t k = 0; k < depth; k += kBlockValues) {
      const int64_t values = lesser(kBlockValues, depth - k);
      for (int64_t j = 0; j < width; j += kPanel) {
        const int64_t own = lesser(kPanel, width - j);
        if (b_transposed) {
          pack_columns<T>({b[column + j] + k, b.stride}, values, own, panels[j / kPanel]);
        } else {
          const auto row = [&](int64_t i) { return b[k + i] + column + j; };
          pack_rows<T>(row, values, own, panels[j / kPanel]);
        }
      }
      for (int64_t first = range.begin; first < range.end; first += kWholeTiles) {
        const int64_t count = lesser(kWholeTiles, range.end - first);
        const int64_t kept = depth > kBlockValues ? first - range.begin : 0;
        A* sums = reinterpret_cast<A*>(storage + kept * kVectors);
        const T* start = a_transposed ? a[k / kPerWord<T>] + first * kPerWord<T> : a[first] + k;
        const Stretch all{0, ceil_div(values, kPerWord<T>)};
        Sweep<T> sweep{start,   a_rows.at, a_steps.at, count,       &all,      1,
                       nullptr, 0,         nullptr,    sum_rows.at, halves.at, k > 0};
        T padded[kWholeTiles * kBlockValues];
        if (values % kPerWord<T> && !a_transposed) {  // the last word would reach into the next row
          for (int64_t i = 0; i < count; ++i) {
            *std::copy_n(a[first + i] + k, values, padded + i * kBlockValues) = T{};
          }
          sweep.a = padded, sweep.a_rows = padded_rows.at;
        }
        for (int64_t j = 0; j < width; j += kPanel) {
          sweep.panel = panels[j / kPanel], sweep.out = sums + j;
          sweep.vectors = ceil_div(lesser(kPanel, width - j), kLanes<T>);
          sweep.run();
        }
        if (k + values == depth) receive(erased, first, count, sums);
      }
    }
  }

  __attribute__((noinline)) void by_marks(Range range, int64_t column, int64_t width,
                                          Receiver receive, const void* erased) const {
    const int64_t start = column + width - kStripWidth;  // the last strip overlaps the one before
    alignas(64) Sums<T> sums[kBlockRows * kStripWidth / kLanes<T>];
    const Matrix<const T> strip{b_transposed ? b[start] : b[0] + start, b.stride};
    sparse.times(strip, b_transposed, range.begin, range.size(), sums);
    receive(erased, range.begin, range.size(), reinterpret_cast<A*>(sums) + (column - start));
  }

  // Reads `b` as it lies, with k across the lanes.
  __attribute__((noinline)) void by_dot_products(Range range, int64_t column, int64_t width,
                                                 Receiver receive, const void* erased) const {
    constexpr int kTogether = 8;
    A sums[kStripWidth + kTogether];
    for (int64_t i = range.begin; i < range.end; ++i) {
      for (int64_t j = 0; j < width; j += kTogether) {
        Sums<T> totals[kTogether] = {};
        for (int64_t k = 0; k < depth; k += kLanes<T> * kPerWord<T>) {
          const Sums<T> x = words_along(a[i], k, depth);
          GD_UNROLL(8)
          for (int n = 0; n < kTogether; ++n) {
            const T* row = b[column + lesser(j + n, width - 1)];
            totals[n] = multiply_add<T>(totals[n], x, words_along(row, k, depth));
          }
        }
        GD_UNROLL(8)
        for (int n = 0; n < kTogether; ++n) sums[j + n] = Lanes<A>::total(totals[n]);
      }
      receive(erased, i, 1, sums);
    }
  }
};

// A `finish` that stores the sums as they are.
template <class T>
struct StoreSums {
  Matrix<T> out;

  template <class At, class V>
  GD_FN void operator()(int64_t row, int64_t column, At at, V sums) const {
    at.store(out[row] + column, sums);
  }
};

template <class T, class Finish>
void share_product(const Product<T>& product, const Finish& finish) {
  share(product.blocks(), threads_for(product.blocks(), product.work()),
        [&](int64_t block, int64_t) { product.run_block(block, finish); });
}

}  // namespace groupdis
