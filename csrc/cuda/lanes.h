// CUDA's `at`: a single column, or a pack of them that moves 16 bytes at a time. Adjacent threads
// take adjacent columns, so accesses coalesce.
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

  template <class T>
  GD_FN Four<A> gather_square(const T* plane, A corner, int32_t width) const {
    const T* p = plane + int32_t(corner);
    return {{A(p[0]), A(p[1]), A(p[width]), A(p[width + 1])}};
  }
};

}  // namespace groupdis

// The next header is written against the values above.
#include "math/doubled.h"

namespace groupdis {

// kCount columns, a power of two, as pairs of pairs. It serves kernels that have a `packing`.
template <class A, int kCount>
struct PackedLanes {
  using Halves = PackedLanes<A, kCount / 2>;
  using Value = Pair<typename Halves::Value>;
  int64_t column;

  // The value whose lane i is get(i).
  template <class Get>
  static GD_FN Value gathered(const Get& get, int first = 0) {
    return {Halves::gathered(get, first), Halves::gathered(get, first + kCount / 2)};
  }

  // Calls put(i, lane i).
  template <class Put>
  static GD_FN void scatter(Value value, const Put& put, int first = 0) {
    Halves::scatter(value.low, put, first);
    Halves::scatter(value.high, put, first + kCount / 2);
  }

  template <class T>
  GD_FN Value load(const T* row) const {
    const Raw<T> raw = *reinterpret_cast<const Raw<T>*>(row + column);
    return gathered([&](int i) {
      const int bit = i * 8 * sizeof(T);
      const uint32_t word = raw.words[bit / 32];
      if constexpr (std::is_same_v<T, BFloat16>) {  // in one instruction, where nvcc takes two
        return reinterpret<A>(bit % 32 ? word & 0xffff0000 : word << 16);
      } else {
        return A(reinterpret<T>(Word<T>(word >> bit % 32)));
      }
    });
  }

  template <class T>
  GD_FN void store(T* row, Value value) const {
    Raw<T> raw{};
    scatter(value, [&](int i, A lane) {
      const int bit = i * 8 * sizeof(T);
      raw.words[bit / 32] |= uint32_t{reinterpret<Word<T>>(T(lane))} << bit % 32;
    });
#ifdef __CUDA_ARCH__  // in an unrolled loop, nvcc would split the assignment into words
    for (int i = 0; i < int(sizeof raw / kPackBytes); ++i) {
      const uint32_t* word = raw.words + 4 * i;
      __stwb(reinterpret_cast<uint4*>(row + column) + i, {word[0], word[1], word[2], word[3]});
    }
#else
    *reinterpret_cast<Raw<T>*>(row + column) = raw;
#endif
  }

  GD_FN bool starts_row() const { return column == 0; }

 private:
  template <class T>
  using Word = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

  template <class T>
  struct alignas(kPackBytes) Raw {
    uint32_t words[kCount * sizeof(T) / 4];
  };
};

template <class A>
struct PackedLanes<A, 1> {
  using Value = A;

  template <class Get>
  static GD_FN A gathered(const Get& get, int first) {
    return get(first);
  }

  template <class Put>
  static GD_FN void scatter(A value, const Put& put, int first) {
    put(first, value);
  }
};

// Merges the lanes of a value into one.
template <class V, class Merge>
GD_FN auto folded(V value, const Merge& merge) {
  if constexpr (kIsPair<V>) {
    return merge(folded(value.low, merge), folded(value.high, merge));
  } else {
    return value;
  }
}

}  // namespace groupdis
