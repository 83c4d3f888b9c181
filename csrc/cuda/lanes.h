// CUDA's `at`: a single column. Adjacent threads take adjacent columns, so accesses coalesce.
#pragma once

#include <cmath>

#include "math/core.h"

namespace groupdis {

template <>
struct Traits<float> {
  using Element = float;
  using Bits = uint32_t;
};

template <>
struct Traits<double> {
  using Element = double;
  using Bits = uint64_t;
};

GD_FN float small_to_float(uint32_t x) { return float(x); }
GD_FN float truncated(float x) { return truncf(x); }
GD_FN double truncated(double x) { return trunc(x); }
GD_FN float square_root(float x) { return sqrtf(x); }
GD_FN double square_root(double x) { return sqrt(x); }

// Returns the low half of x * factor and leaves the other in `high`.
GD_FN uint32_t multiply_wide(uint32_t x, uint32_t factor, uint32_t& high) {
  const uint64_t product = uint64_t{x} * factor;
  high = uint32_t(product >> 32);
  return uint32_t(product);
}

template <class A>
struct Lane {
  using Value = A;
  int64_t column;
  bool in_use = true;

  template <class T>
  GD_FN A load(const T* row) const {
    return static_cast<A>(row[column]);
  }

  template <class T>
  GD_FN void store(T* row, A value) const {
    row[column] = static_cast<T>(value);
  }

  GD_FN Lane moved(int64_t offset, int64_t end) const {
    return {column + offset, column + offset < end};
  }

  GD_FN bool starts_row() const { return column == 0; }
  GD_FN bool any() const { return in_use; }
  GD_FN bool reaches(int64_t other) const { return column >= other; }
  GD_FN bool before(int64_t other) const { return column < other; }
  GD_FN A masked(A value) const { return value; }
  GD_FN A columns() const { return A(column); }
  GD_FN uint32_t column_words() const { return uint32_t(column); }
  GD_FN A from_float(float value) const { return value; }

  GD_FN Four<A> gather_square(const uint8_t* plane, A corner, int32_t width) const {
    const uint8_t* p = plane + int32_t(corner);
    return {{A(p[0]), A(p[1]), A(p[width]), A(p[width + 1])}};
  }
};

}  // namespace groupdis
