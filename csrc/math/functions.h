// exp, log and sine without branches or table look-ups, so that they run across SIMD lanes.
// Each is a range reduction and a Taylor series cut off at about the type's rounding error.
#pragma once

#include "math/core.h"

namespace groupdis {

template <class S>
struct Format;

template <>
struct Format<float> {
  using Word = uint32_t;
  static constexpr int kMantissa = 23, kBias = 127, kExpTerms = 6, kAtanhTerms = 5;
  static constexpr float kExpMin = -104.5f, kExpMax = 89.f, kLowest = -3e38f;
  static constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
};

template <>
struct Format<double> {
  using Word = uint64_t;
  static constexpr int kMantissa = 52, kBias = 1023, kExpTerms = 13, kAtanhTerms = 16;
  static constexpr double kExpMin = -746., kExpMax = 710., kLowest = -1e308;
  static constexpr double kLn2High = 0.693145751953125, kLn2Low = 1.42860682030941723212e-6;
};

template <class V>
GD_FN V magnitude(V x) {
  using Word = typename Format<Element<V>>::Word;
  return reinterpret<V>(reinterpret<Bits<V>>(x) & (~Word{0} >> 1));
}

template <int N>
inline constexpr double kFactorial = N * kFactorial<N - 1>;
template <>
inline constexpr double kFactorial<0> = 1;

// The sum over j = First, First + Step, ... up to Last of kAt<j> x^((j - First) / Step).
template <class Terms, int First, int Step, int Last, class V>
GD_FN V horner(V x) {
  constexpr Element<V> coefficient = Terms::template kAt<First>;
  if constexpr (First + Step > Last) {
    return splat<V>(coefficient);
  } else {
    return coefficient + x * horner<Terms, First + Step, Step, Last>(x);
  }
}

// The same, with every other term in a chain of its own, which halves the latency.
template <class Terms, int First, int Step, int Last, class V>
GD_FN V series(V x) {
  const V square = x * x;
  return horner<Terms, First, 2 * Step, Last>(square) +
         x * horner<Terms, First + Step, 2 * Step, Last>(square);
}

struct InverseFactorials {
  template <int N>
  static constexpr double kAt = 1 / kFactorial<N>;
};

struct TwiceInverses {
  template <int N>
  static constexpr double kAt = 2.0 / N;
};

// log((1 + s) / (1 - s)) for |s| <= 1/3.
template <class V>
GD_FN V twice_atanh(V s) {
  return s * series<TwiceInverses, 1, 2, 2 * Format<Element<V>>::kAtanhTerms + 1>(s * s);
}

// Adding this rounds a small number to an integer, which lands in the low mantissa bits.
template <class S>
inline constexpr S kRounder = S(3) * (typename Format<S>::Word{1} << (Format<S>::kMantissa - 1));

// exp(x) as mantissa * 2^n. `biased` is n + kOffset, as an integer.
template <int kOffset, class V>
GD_FN V exp_mantissa(V x, Bits<V>& biased) {
  using S = Element<V>;
  using F = Format<S>;
  const V rounded = x * S(1.4426950408889634) + kRounder<S>;
  const V n = rounded - kRounder<S>;
  biased = reinterpret<Bits<V>>(rounded) - (reinterpret<typename F::Word>(kRounder<S>) - kOffset);
  return series<InverseFactorials, 0, 1, F::kExpTerms>(x - n * F::kLn2High - n * F::kLn2Low);
}

// 2^n is applied as two factors, so that results underflow gradually and overflow to infinity.
template <class V>
GD_FN V exponential(V x) {
  using F = Format<Element<V>>;
  x = at_most(at_least(x, splat<V>(F::kExpMin)), splat<V>(F::kExpMax));
  Bits<V> both;
  const V mantissa = exp_mantissa<2 * F::kBias>(x, both);
  const Bits<V> half = both >> 1;
  return mantissa * reinterpret<V>(half << F::kMantissa) *
         reinterpret<V>((both - half) << F::kMantissa);
}

// exp(x) for a sum with 1. It stays above the subnormal numbers, so 2^n is a single factor, which
// is infinite for the largest x.
template <class V>
GD_FN V bounded_exponential(V x) {
  using F = Format<Element<V>>;
  x = at_most(at_least(x, splat<V>(-F::kExpMax / 2)), splat<V>(F::kExpMax));
  Bits<V> biased;
  const V mantissa = exp_mantissa<F::kBias>(x, biased);
  return mantissa * reinterpret<V>(biased << F::kMantissa);
}

// exp(-|x|), which cannot overflow, so one of the two factors is a constant.
template <class V>
GD_FN V decay(V x) {
  using F = Format<Element<V>>;
  Bits<V> biased;
  const V mantissa =
      exp_mantissa<F::kBias + 64>(-at_most(magnitude(x), splat<V>(-F::kExpMin)), biased);
  return mantissa * reinterpret<V>(biased << F::kMantissa) * Element<V>(0x1p-64);
}

// log(1 + x) for x in [0, 1].
template <class V>
GD_FN V log_one_plus(V x) {
  return twice_atanh(x / (x + 2));
}

// log(x) for x that is positive, finite and not subnormal; anything not finite gives NaN.
template <class V>
GD_FN V logarithm(V x) {
  using S = Element<V>;
  using F = Format<S>;
  using Word = typename F::Word;
  // x = m * 2^n with m in [sqrt(1/2), sqrt(2)).
  const Word low = reinterpret<Word>(S(0.7071067811865476));
  const Bits<V> shifted = reinterpret<Bits<V>>(x) + (reinterpret<Word>(S(1)) - low);
  const V m = reinterpret<V>((shifted & ((Word{1} << F::kMantissa) - 1)) + low);
  const V n = reinterpret<V>((shifted >> F::kMantissa) + reinterpret<Word>(kRounder<S>)) -
              (kRounder<S> + F::kBias);
  return n * S(0.6931471805599453) + twice_atanh((m - 1) / (m + 1)) + (x - x);
}

// sin(x) and cos(x) for |x| <= pi/2, to float accuracy.
template <class V>
GD_FN V sine(V x) {
  return x * series<InverseFactorials, 1, 2, 11>(-x * x);
}

template <class V>
GD_FN V cosine(V x) {
  return series<InverseFactorials, 0, 2, 12>(-x * x);
}

}  // namespace groupdis
