// Counter-based noise: Philox-4x32-10 (Salmon et al. 2011). The bits of an element depend only on
// the key, its row and column and the row's width, not on the device or the number of threads.
#pragma once

#include "math/functions.h"

namespace groupdis {

template <class Word>
GD_FN Four<Word> philox(uint64_t key, Word column, uint64_t row) {
  uint32_t key0 = uint32_t(key), key1 = uint32_t(key >> 32);
  Word a = column, b = Word{}, c = Word{} + uint32_t(row), d = Word{} + uint32_t(row >> 32);
  GD_UNROLL(10)
  for (int round = 0; round < 10; ++round) {
    Word high0, high1;
    const Word low0 = multiply_wide(a, 0xD2511F53u, high0);
    const Word low1 = multiply_wide(c, 0xCD9E8D57u, high1);
    a = high1 ^ b ^ key0;
    b = low1;
    c = high0 ^ d ^ key1;
    d = low0;
    key0 += 0x9E3779B9u;
    key1 += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// Each word as a float in (0, 1].
struct Uniform {
  template <class Word>
  static GD_FN auto from(Word word) {
    return (small_to_float(word >> 1) + 0.5f) * 0x1p-31f;
  }

  template <class Word>
  static GD_FN auto from(const Four<Word>& words) {
    const auto& w = words.value;
    return Four<decltype(from(w[0]))>{{from(w[0]), from(w[1]), from(w[2]), from(w[3])}};
  }
};

// Box-Muller. The angle covers half a turn and the bit that Uniform drops picks the half.
struct Normal {
  template <class Word>
  static GD_FN auto from(const Four<Word>& words) {
    using F = decltype(Uniform::from(Word{}));
    Four<F> normal;
    GD_UNROLL(2)
    for (int i = 0; i < 4; i += 2) {
      const F length = square_root(-2 * logarithm(Uniform::from(words.value[i])));
      const F radius = reinterpret<F>(reinterpret<Word>(length) ^ (words.value[i + 1] << 31));
      const F angle = (Uniform::from(words.value[i + 1]) - 0.5f) * 3.14159265358979f;
      normal.value[i] = radius * cosine(angle);
      normal.value[i + 1] = radius * sine(angle);
    }
    return normal;
  }
};

// A counter yields four numbers, which go to the four quarters of the row, so that neighbouring
// lanes still touch neighbouring columns. Returns a quarter's width.
GD_FN int64_t quarter_of(int64_t width) { return ceil_div(width, 32) * 8; }

// Like row.sum(width, body), but calls body(at, noise).
template <class Distribution, class Row, class Body>
GD_FN auto sum_with_noise(const Row& row, int64_t width, uint64_t key, const Body& body) {
  const int64_t quarter = quarter_of(width);
  return row.sum(quarter, [&](auto at) GD_LAMBDA {
    const auto noise = Distribution::from(philox(key, at.column_words(), row.index));
    typename decltype(at)::Value total{};
    for (int i = 0; i < 4; ++i) {
      const auto part = at.moved(i * quarter, width);
      if (part.any()) total += part.masked(body(part, at.from_float(noise.value[i])));
    }
    return total;
  });
}

// Like row.each(width, body), but calls body(at, noise).
template <class Distribution, class Row, class Body>
GD_FN void each_with_noise(const Row& row, int64_t width, uint64_t key, const Body& body) {
  const int64_t quarter = quarter_of(width);
  row.each(quarter, [&](auto at) GD_LAMBDA {
    const auto noise = Distribution::from(philox(key, at.column_words(), row.index));
    GD_UNROLL(4)
    for (int i = 0; i < 4; ++i) {
      const auto part = at.moved(i * quarter, width);
      if (part.any()) body(part, at.from_float(noise.value[i]));
    }
  });
}

}  // namespace groupdis
