// Vocabulary of the arithmetic that the CPU and CUDA kernels share.
//
// A kernel is a struct of pointers with `operator()(Row row)`. The back end decides what a row is
// run by (a thread with SIMD lanes, or a team of CUDA threads) and gives it this interface:
//
//   row.index            which row this is
//   row.each(n, body)    calls body(at) until columns [0, n) are covered
//   row.sum(n, body)     the same, and returns the sum of what body returns, in a fixed order
//   row.largest(n, body) the same, and returns the largest of what body returns
//   row.leads()          true for exactly one of those who run the row
//   row.expect(p, n)     a hint that p[0, n) will be needed soon
//
// `at` stands for a few adjacent columns: SIMD registers on the CPU, one or a pack on CUDA.
// at.load(p) and at.store(p, v) touch p[column] and convert between the stored type and the
// accumulation type. Values, `V` below, are scalars or GCC vectors, so arithmetic is written with
// operators and `choose` and never branches on a value.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define GD_PRAGMA(text) _Pragma(#text)
#ifdef __CUDACC__
#define GD_FN __host__ __device__ __forceinline__
#define GD_LAMBDA
#else
#define GD_FN inline __attribute__((always_inline))
#define GD_LAMBDA __attribute__((always_inline))
#endif
#ifdef __CUDA_ARCH__
#define GD_UNROLL(count) GD_PRAGMA(unroll count)
#elif defined(__CUDACC__)
#define GD_UNROLL(count)
#else
#define GD_UNROLL(count) GD_PRAGMA(GCC unroll count)
#endif

namespace groupdis {

using BFloat16 = torch::headeronly::BFloat16;
using Half = torch::headeronly::Half;

// The type in which values stored as T are computed and summed.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Rows of adjacent elements, `stride` apart. Null when an optional operand is absent.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;

  GD_FN T* operator[](int64_t row) const { return data + row * stride; }
  GD_FN explicit operator bool() const { return data != nullptr; }
  GD_FN Matrix from_column(int64_t column) const { return {data + column, stride}; }
  template <class Const, class = std::enable_if_t<std::is_same_v<Const, const T>>>
  GD_FN operator Matrix<Const>() const {
    return {data, stride};
  }
};

// A kernel may have a `packing()` that returns packs_of<T>(all that it loads and stores by `at`),
// where T is the narrowest of their types. If they are aligned, CUDA moves 16 bytes of T at a time.
constexpr int kPackBytes = 16;

template <int kCount>
struct Packing {
  static constexpr int kColumns = kCount;
  bool aligned = false;
};

template <class T>
using PackingOf = Packing<sizeof(T) < sizeof(double) ? kPackBytes / sizeof(T) : 1>;

inline bool is_aligned(const void* data) { return uintptr_t(data) % kPackBytes == 0; }

template <class T>
bool is_aligned(Matrix<T> rows) {
  return !rows || (is_aligned(rows.data) && rows.stride * sizeof(T) % kPackBytes == 0);
}

template <class T, class... Operands>
PackingOf<T> packs_of(Operands... operands) {
  return {(is_aligned(operands) && ...)};
}

// Kernels that may share a launch; see cuda/joined.h. A member may be such a list itself.
template <class... Members>
struct Kernels {};

template <class V>
struct Four {
  V value[4];
};

GD_FN int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
GD_FN int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
GD_FN int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

// Tensors without row structure are cut into rows of this many elements.
constexpr int64_t kFlatRow = 2048;

// The length of `row` when `count` elements are cut that way; zero past the end.
GD_FN int64_t flat_width(int64_t count, int64_t row) {
  return greater(0, lesser(kFlatRow, count - row * kFlatRow));
}

template <class To, class From>
GD_FN To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class Mask, class V>
GD_FN V choose(Mask mask, V if_true, V if_false) {
  return mask ? if_true : if_false;
}

// These two return NaN when x is NaN. Back ends may have faster overloads.
template <class V>
GD_FN V at_least(V x, V bound) {
  return choose(bound > x, bound, x);
}

template <class V>
GD_FN V at_most(V x, V bound) {
  return choose(bound < x, bound, x);
}

// Specialised by each back end: V's element type, and the unsigned type of V's shape.
template <class V>
struct Traits;

template <class V>
using Element = typename Traits<V>::Element;

template <class V>
using Bits = typename Traits<V>::Bits;

template <class V, class S>
GD_FN V splat(S value) {
  return static_cast<Element<V>>(value) - V{};  // unlike 0 + x, x - 0 folds away
}

// The sum of term(i), for i below `rows`, in the columns `at`. Runs of rows are summed apart, which
// keeps the rounding error of a long sum small.
template <class At, class Term>
GD_FN auto sum_rows(At, int64_t rows, const Term& term) {
  constexpr int64_t kRun = 64;
  typename At::Value total{};
  for (int64_t begin = 0; begin < rows; begin += kRun) {
    typename At::Value run{};
    for (int64_t i = begin; i < lesser(rows, begin + kRun); ++i) run += term(i);
    total += run;
  }
  return total;
}

// out (rows, columns) = a b, where each operand may be given as its transpose. Each back end has a
// `multiply` for it.
template <class A>
struct MatrixProduct {
  Matrix<const A> a;
  bool a_transposed;
  Matrix<const A> b;
  bool b_transposed;
  Matrix<A> out;
  int64_t rows, columns, depth;
};

}  // namespace groupdis
