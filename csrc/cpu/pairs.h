// Two SIMD registers that act as one value. A chain such as exp then log is so long that a core
// cannot see past it to the next columns; running two chains in step keeps its units busy.
#pragma once

#include "cpu/lanes.h"
// The next header is written against the values above.
#include "math/doubled.h"

namespace groupdis {

GD_FN Pair<Words> multiply_wide(Pair<Words> x, uint32_t factor, Pair<Words>& high) {
  return {multiply_wide(x.low, factor, high.low), multiply_wide(x.high, factor, high.high)};
}

// `at` for two registers of adjacent columns.
template <class A>
struct PairedLanes {
  using Value = Pair<Vector<A>>;
  Lanes<A> low, high;

  template <class T>
  GD_FN Value load(const T* row) const {
    return {low.load(row), high.load(row)};
  }

  template <class T>
  GD_FN void store(T* row, Value value) const {
    low.store(row, value.low);
    high.store(row, value.high);
  }

  GD_FN PairedLanes moved(int64_t offset, int64_t end) const {
    return {low.moved(offset, end), high.moved(offset, end)};
  }

  GD_FN bool starts_row() const { return low.starts_row(); }
  GD_FN bool any() const { return low.any(); }
  GD_FN bool reaches(int64_t other) const { return high.reaches(other); }
  GD_FN auto before(int64_t other) const { return Pair{low.before(other), high.before(other)}; }
  GD_FN Value masked(Value x) const { return {low.masked(x.low), high.masked(x.high)}; }
  GD_FN Value columns() const { return {low.columns(), high.columns()}; }
  GD_FN Pair<Words> column_words() const { return {low.column_words(), high.column_words()}; }
  GD_FN Value from_float(Pair<Floats> x) const {
    return {low.from_float(x.low), high.from_float(x.high)};
  }

  template <class T>
  GD_FN Four<Value> gather_square(const T* plane, Value corner, int32_t width) const {
    const auto a = low.gather_square(plane, corner.low, width);
    const auto b = high.gather_square(plane, corner.high, width);
    const auto both = [&](int i) GD_LAMBDA { return Value{a.value[i], b.value[i]}; };
    return {{both(0), both(1), both(2), both(3)}};
  }
};

}  // namespace groupdis
