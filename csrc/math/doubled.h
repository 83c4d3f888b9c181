// Two values that act as one, of which each may be such a pair again. The back end's own values and
// their functions must be declared first.
#pragma once

#include "math/core.h"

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

template <class V>
inline constexpr bool kIsPair = false;
template <class V>
inline constexpr bool kIsPair<Pair<V>> = true;

template <class V, class X>
GD_FN Pair<V> paired(X x) {
  if constexpr (!std::is_arithmetic_v<X> || std::is_arithmetic_v<V>) {
    return {V(x), V(x)};
  } else if constexpr (kIsPair<V>) {
    return paired<V>(paired<decltype(V::low)>(x));
  } else {
    return paired<V>(static_cast<std::decay_t<decltype(V{}[0])>>(x) - V{});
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

}  // namespace groupdis
