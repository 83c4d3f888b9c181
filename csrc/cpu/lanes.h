// The CPU's `at`: one SIMD register of adjacent columns. The width follows the compiler's flags.
#pragma once

#include <cmath>

#include "math/core.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace groupdis {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define GD_SIMD(name) _mm512_##name
using Register = __m512i;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define GD_SIMD(name) _mm256_##name
using Register = __m256i;
#else
constexpr int kVectorBytes = 16;
#endif

template <class S, int kLanes>
struct VectorOf {
  typedef S Type __attribute__((vector_size(sizeof(S) * kLanes)));
};

template <class S, int kLanes = kVectorBytes / sizeof(S)>
using Vector = typename VectorOf<S, kLanes>::Type;

// bfloat16 on a processor that is known to have instructions for it.
struct NativeBFloat16 : BFloat16 {};

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<uint32_t>;

template <>
struct Traits<Floats> {
  using Element = float;
  using Bits = Words;
};

template <>
struct Traits<Doubles> {
  using Element = double;
  using Bits = Vector<uint64_t>;
};

// A vector whose lane i is make(i).
template <class V, class Make>
GD_FN V by_lane(const Make& make) {
  V result;
  GD_UNROLL(16)
  for (int i = 0; i < int(sizeof(V) / sizeof(result[0])); ++i) result[i] = make(i);
  return result;
}

GD_FN Floats small_to_float(Words x) {
  return __builtin_convertvector(reinterpret<Vector<int32_t>>(x), Floats);
}

#ifdef GD_SIMD
GD_FN Floats at_least(Floats x, Floats bound) { return GD_SIMD(max_ps)(bound, x); }
GD_FN Floats at_most(Floats x, Floats bound) { return GD_SIMD(min_ps)(bound, x); }

// For each lane, the four bytes that lie kStep times its offset after `base`.
template <int kStep>
GD_FN Register gather_words(const void* base, Register offset) {
#ifdef __AVX512F__
  return _mm512_i32gather_epi32(offset, base, kStep);
#else
  return _mm256_i32gather_epi32(static_cast<const int*>(base), offset, kStep);
#endif
}
#endif

// x without its fraction, for x in the range of int32.
template <class V>
GD_FN V truncated(V x) {
  using Integers = Vector<int32_t, sizeof(V) / sizeof(Element<V>)>;
  return __builtin_convertvector(__builtin_convertvector(x, Integers), V);
}

template <class V>
GD_FN V square_root(V x) {
#ifdef GD_SIMD
  if constexpr (std::is_same_v<V, Floats>) {
    return GD_SIMD(sqrt_ps)(x);
  } else {
    return GD_SIMD(sqrt_pd)(x);
  }
#else
  return by_lane<V>([&](int i) { return std::sqrt(x[i]); });
#endif
}

// Returns the low half of x * factor and leaves the other in `high`.
GD_FN Words multiply_wide(Words x, uint32_t factor, Words& high) {
#ifdef GD_SIMD
  using Pairs = Vector<uint64_t>;
  const auto product = [&](Pairs pairs) GD_LAMBDA {
    return Words(GD_SIMD(mul_epu32)(Register(pairs), GD_SIMD(set1_epi32)(factor)));
  };
  const Words even = product(Pairs(x)), odd = product(Pairs(x) >> 32);
  const auto is_odd = by_lane<Vector<int32_t>>([](int i) { return -(i & 1); });
  high = is_odd ? odd : Words(Pairs(even) >> 32);
#else
  high = by_lane<Words>([&](int i) { return uint32_t(uint64_t{x[i]} * factor >> 32); });
#endif
  return x * factor;
}

// Copies `bytes`, fewer than kLimit, in pieces of fixed size that compile to single moves.
template <int kLimit, int kSmallest>
GD_FN void copy_short(char* to, const char* from, int bytes) {
  if constexpr (kLimit > kSmallest) {
    constexpr int kPiece = kLimit / 2;
    const int done = bytes & kPiece;
    if (done) memcpy(to, from, kPiece);
    copy_short<kPiece, kSmallest>(to + done, from + done, bytes);
  }
}

template <class A>
struct Lanes {
  static constexpr int kWidth = kVectorBytes / sizeof(A);
  using Value = Vector<A>;
  using Signed = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;

  int64_t column;
  int count;  // lanes in use; memory past them is never touched

  template <class T>
  GD_FN Value load(const T* row) const {
    return widen(read<Stored<T>>(row + column), T{});
  }

  template <class T>
  GD_FN void store(T* row, Value value) const {
    const auto stored = narrow(value, T{});
    if (count == kWidth) {
      memcpy(static_cast<void*>(row + column), &stored, sizeof stored);
    } else {
#ifdef __AVX512F__
      Register padded{};
      memcpy(&padded, &stored, sizeof stored);
      _mm512_mask_storeu_epi8(row + column, byte_mask(sizeof(T)), padded);
#else
      // AVX2 has a masked store, but it is slower than this on AMD processors.
      copy_short<sizeof stored, sizeof(T)>(reinterpret_cast<char*>(row + column),
                                           reinterpret_cast<const char*>(&stored),
                                           count * sizeof(T));
#endif
    }
  }

  // The same lanes `offset` columns on, less those at or past `end`.
  GD_FN Lanes moved(int64_t offset, int64_t end) const {
    return {column + offset, int(greater(0, lesser(count, end - column - offset)))};
  }

  GD_FN bool starts_row() const { return column == 0; }
  GD_FN bool any() const { return count > 0; }
  GD_FN bool reaches(int64_t other) const { return column + count > other; }
  GD_FN auto before(int64_t other) const {
    return lane_numbers<Signed>() < Signed(greater(0, lesser(kWidth, other - column)));
  }
  GD_FN Value masked(Value value) const {
    if (count == kWidth) return value;
    return lane_numbers<Signed>() < count ? value : Value{};
  }
  GD_FN Value columns() const { return lane_numbers<A>() + A(column); }
  GD_FN Words column_words() const { return lane_numbers<uint32_t>() + uint32_t(column); }

  GD_FN Value from_float(Floats value) const {
    if constexpr (std::is_same_v<A, float>) {
      return value;
    } else {
      return by_lane<Value>([&](int i) { return value[i]; });
    }
  }

  // The 2 x 2 pixels whose first is plane[corner], for every lane, in use or not.
  GD_FN Four<Value> gather_square(const uint8_t* plane, Value corner, int32_t width) const {
    using Integers = Vector<int32_t, kWidth>;
    const Integers offset = __builtin_convertvector(corner, Integers);
    const auto pixel = [](Integers word, int byte) GD_LAMBDA {
      return __builtin_convertvector((word >> 8 * byte) & 255, Value);
    };
#ifdef GD_SIMD
    if constexpr (std::is_same_v<A, float>) {
      // A gather reads four bytes. The upper pair starts them and the lower pair ends them, so
      // both reads stay between the square's first and last pixel.
      const auto upper = Integers(gather_words<1>(plane, Register(offset)));
      const auto lower = Integers(gather_words<1>(plane + width - 2, Register(offset)));
      return {{pixel(upper, 0), pixel(upper, 1), pixel(lower, 2), pixel(lower, 3)}};
    }
#endif
    const Integers square = by_lane<Integers>([&](int i) {
      const uint8_t* p = plane + offset[i];
      return int32_t(p[0] | p[1] << 8 | p[width] << 16 | uint32_t{p[width + 1]} << 24);
    });
    return {{pixel(square, 0), pixel(square, 1), pixel(square, 2), pixel(square, 3)}};
  }

  GD_FN Four<Value> gather_square(const A* plane, Value corner, int32_t width) const {
    const auto offset = __builtin_convertvector(corner, Vector<int32_t, kWidth>);
    const auto gather = [&](const A* base) GD_LAMBDA {
#ifdef GD_SIMD
      if constexpr (std::is_same_v<A, float>) return Value(gather_words<4>(base, Register(offset)));
#endif
      return by_lane<Value>([&](int i) { return base[offset[i]]; });
    };
    return {{gather(plane), gather(plane + 1), gather(plane + width), gather(plane + width + 1)}};
  }

  // Adds the lanes pairwise.
  template <class V>
  static GD_FN A total(V value) {
    constexpr int kHalf = sizeof(V) / sizeof(A) / 2;
    if constexpr (kHalf == 1) {
      return value[0] + value[1];
    } else {
      Vector<A, kHalf> halves[2];
      memcpy(halves, &value, sizeof value);
      return total(halves[0] + halves[1]);
    }
  }

 private:
  template <class T>
  using Stored = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
  using Shorts = Vector<uint16_t, kWidth>;

  template <class S>
  static GD_FN Vector<S> lane_numbers() {
    return by_lane<Vector<S>>([](int i) { return S(i); });
  }

  GD_FN uint64_t byte_mask(int size) const { return (uint64_t{1} << count * size) - 1; }

  template <class S>
  GD_FN Vector<S, kWidth> read(const void* from) const {
    Vector<S, kWidth> value{};
    if (count == kWidth) {
      memcpy(&value, from, sizeof value);
      return value;
    }
#if defined(__AVX512F__)
    const Register padded = _mm512_maskz_loadu_epi8(byte_mask(sizeof(S)), from);
    memcpy(&value, &padded, sizeof value);
    return value;
#elif defined(__AVX2__)
    if constexpr (sizeof value == kVectorBytes) {
      const auto in_use = Register(lane_numbers<Signed>() < count);
      return reinterpret<Vector<S, kWidth>>(_mm256_maskload_epi32((const int*)from, in_use));
    }
#endif
    Vector<S, kWidth> filled{};
    copy_short<sizeof filled, sizeof(S)>(reinterpret_cast<char*>(&filled),
                                         static_cast<const char*>(from), count * sizeof(S));
    return filled;
  }

  static GD_FN Value widen(Value value, A) { return value; }
  static GD_FN Value narrow(Value value, A) { return value; }

  static GD_FN Value widen(Vector<uint8_t, kWidth> bytes, uint8_t) {
#ifdef GD_SIMD
    if constexpr (std::is_same_v<A, float>) {
      __m128i padded{};
      memcpy(&padded, &bytes, sizeof bytes);
      return GD_SIMD(cvtepi32_ps)(GD_SIMD(cvtepu8_epi32)(padded));
    }
#endif
    return by_lane<Value>([&](int i) { return bytes[i]; });
  }

  template <class Raw>
  static GD_FN Value widen(Raw raw, BFloat16) {
#ifdef GD_SIMD
    using Half16 = Vector<long long, kWidth / 4>;
    return reinterpret<Value>(Words(GD_SIMD(cvtepu16_epi32)(Half16(raw))) << 16);
#else
    return reinterpret<Value>(__builtin_convertvector(raw, Words) << 16);
#endif
  }

  template <class V>
  static GD_FN Shorts narrow(V value, BFloat16) {
    const Words bits = reinterpret<Words>(value);
    const Words nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    const Words result = value == value ? nearest_even : Words{} + 0x7FC0;
#if defined(__AVX2__) && !defined(__AVX512F__)
    const Register wide = Register(result);
    return Shorts(
        _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
    return __builtin_convertvector(result, Shorts);
#endif
  }

#ifdef __AVX512BF16__
  template <class V>
  static GD_FN Shorts narrow(V value, NativeBFloat16) {
    return reinterpret<Shorts>(_mm512_cvtneps_pbh(value));
  }
#endif

  template <class Raw>
  static GD_FN Value widen(Raw raw, Half) {
#ifdef GD_SIMD
    return GD_SIMD(cvtph_ps)(Vector<long long, kWidth / 4>(raw));
#else
    return by_lane<Value>([&](int i) { return float(Half(raw[i], Half::from_bits())); });
#endif
  }

  template <class V>
  static GD_FN Shorts narrow(V value, Half) {
#ifdef GD_SIMD
    return Shorts(GD_SIMD(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT));
#else
    return by_lane<Shorts>([&](int i) { return Half(value[i]).x; });
#endif
  }
};

}  // namespace groupdis
