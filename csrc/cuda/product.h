// Products over the pairs of a batch, which are too small to be worth a launch of cuBLAS's.
#pragma once

#include "cuda/launch.h"

namespace groupdis {

template <class A>
struct Transpose {
  Matrix<const A> in;
  Matrix<A> out;
  int64_t width;  // of `out`

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    row.each(width, [&](Lane<A> at) { at.store(out[row.index], in[at.column][row.index]); });
  }
};

// A thread makes one column of kRows rows, for which it reads `b` once. `b` is not transposed.
template <class A>
struct Multiply {
  static constexpr int kRows = 4;
  MatrixProduct<A> job;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    using Values = PackedLanes<A, kRows>;
    const int64_t first = row.index * kRows, step = job.a_transposed ? job.a.stride : 1;
    const A* starts[kRows];
    for (int i = 0; i < kRows; ++i) {
      const int64_t own = lesser(first + i, job.rows - 1);
      starts[i] = job.a_transposed ? job.a.data + own : job.a[own];
    }
    row.each(job.columns, [&](Lane<A> at) {
      const auto sums = sum_rows(Values{}, job.depth, [&](int64_t k) {
        return Values::gathered([&](int i) { return starts[i][k * step]; }) * at.load(job.b[k]);
      });
      Values::scatter(sums, [&](int i, A sum) {
        if (first + i < job.rows) at.store(job.out[first + i], sum);
      });
    });
  }
};

template <class A>
using Multiplying = Kernels<Transpose<A>, Multiply<A>>;

template <class A, class Call>
void multiply(Call& call, MatrixProduct<A> job) {
  if (job.b_transposed) {  // so that adjacent threads read adjacent values
    const Matrix<A> b = call.template scratch<A>(job.depth, job.columns);
    call.template map<A>(job.depth, job.columns, 1, Transpose<A>{job.b, b, job.columns});
    job.b = b;
  }
  constexpr int kRows = Multiply<A>::kRows;
  call.template map<A>(ceil_div(job.rows, kRows), job.columns, kRows * job.depth, Multiply<A>{job});
}

}  // namespace groupdis
