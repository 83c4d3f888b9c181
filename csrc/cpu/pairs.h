// Two SIMD registers that act as one value. A chain such as exp then log is so long that a core
// cannot see past it to the next columns; running two chains in step keeps its units busy.
#pragma once

#include "cpu/lanes.h"

namespace groupdis {

template <class V>
struct Pair {
  V low, high;
};

template <class V>
Pair(V, V) -> Pair<V>;

template <class V>
struct Traits<Pair<V>> {
  using Element = groupdis::Element<V>;
  using Bits = Pair<groupdis::Bits<V>>;
};

template <class V, class X>
GD_FN Pair<V> paired(X x) {
  if constexpr (std::is_arithmetic_v<X>) {
    const V each = static_cast<std::decay_t<decltype(V{}[0])>>(x) - V{};
    return {each, each};
  } else {
    return {x, x};
  }
}

// An operand that is not a pair stands for both halves.
#define GD_OPERATOR(op)                            \
  template <class V>                               \
  GD_FN auto operator op(Pair<V> x, Pair<V> y) {   \
    return Pair{x.low op y.low, x.high op y.high}; \
  }                                                \
  template <class V, class Y>                      \
  GD_FN auto operator op(Pair<V> x, Y y) {         \
    return x op paired<V>(y);                      \
  }                                                \
  template <class X, class V>                      \
  GD_FN auto operator op(X x, Pair<V> y) {         \
    return paired<V>(x) op y;                      \
  }
// clang-format off
GD_OPERATOR(+) GD_OPERATOR(-) GD_OPERATOR(*) GD_OPERATOR(/) GD_OPERATOR(&) GD_OPERATOR(^)
GD_OPERATOR(<<) GD_OPERATOR(>>) GD_OPERATOR(<) GD_OPERATOR(<=) GD_OPERATOR(>) GD_OPERATOR(==)
#undef GD_OPERATOR

#define GD_FUNCTION(name) \
  template <class V> GD_FN auto name(Pair<V> x) { return Pair{name(x.low), name(x.high)}; }
GD_FUNCTION(small_to_float) GD_FUNCTION(truncated) GD_FUNCTION(square_root)
#undef GD_FUNCTION

template <class V>
GD_FN Pair<V> operator-(Pair<V> x) { return {-x.low, -x.high}; }
// clang-format on

template <class V>
GD_FN void operator+=(Pair<V>& x, Pair<V> y) {
  x = x + y;
}

template <class To, class V>
GD_FN To reinterpret(Pair<V> x) {
  return {reinterpret<decltype(To::low)>(x.low), reinterpret<decltype(To::low)>(x.high)};
}

template <class Mask, class V>
GD_FN Pair<V> choose(Pair<Mask> mask, Pair<V> x, Pair<V> y) {
  return {choose(mask.low, x.low, y.low), choose(mask.high, x.high, y.high)};
}

template <class V>
GD_FN Pair<V> at_least(Pair<V> x, Pair<V> bound) {
  return {at_least(x.low, bound.low), at_least(x.high, bound.high)};
}

template <class V>
GD_FN Pair<V> at_most(Pair<V> x, Pair<V> bound) {
  return {at_most(x.low, bound.low), at_most(x.high, bound.high)};
}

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

  GD_FN Four<Value> gather_square(const uint8_t* plane, Value corner, int32_t width) const {
    const auto a = low.gather_square(plane, corner.low, width);
    const auto b = high.gather_square(plane, corner.high, width);
    const auto both = [&](int i) GD_LAMBDA { return Value{a.value[i], b.value[i]}; };
    return {{both(0), both(1), both(2), both(3)}};
  }
};

}  // namespace groupdis
