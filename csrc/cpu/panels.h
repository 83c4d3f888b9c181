// Packs the second operand of a product into the tile's panels. Columns past the end become zeros.
#pragma once

#include "cpu/tile.h"

namespace groupdis {

// The lanes from `column` on, in a row of `width` columns.
template <class T>
GD_FN Lanes<Acc<T>> lanes_from(int64_t column, int64_t width) {
  return {column, int(greater(0, lesser(kLanes<T>, width - column)))};
}

// The words that pair each value of `first` with that of `second`, which may be null for zeros.
// Where a word holds one value, just `first`.
template <class T>
GD_FN Sums<T> words_across(Lanes<Acc<T>> at, const T* first, const T* second) {
  if constexpr (kPerWord<T> == 1) {
    return at.load(first);
  } else {
    const Words low = reinterpret<Words>(at.load(first)) >> 16;
    return reinterpret<Sums<T>>(second ? low | reinterpret<Words>(at.load(second)) : low);
  }
}

// A vector of the words that start at row[from], with zeros from row[end] on.
template <class T>
GD_FN Sums<T> words_along(const T* row, int64_t from, int64_t end) {
  Sums<T> words;
  if (end - from >= kLanes<T> * kPerWord<T>) {
    memcpy(&words, row + from, sizeof words);
    return words;
  }
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) {
    return (Sums<T>)_mm512_maskz_loadu_epi16((uint32_t{1} << (end - from)) - 1, row + from);
  }
#endif
  return lanes_from<T>(from, end).load(row);
}

// The lanes of x and y in turn, starting with lane kFirst.
template <size_t kFirst, class V, size_t... kLane>
GD_FN V interleaved(V x, V y, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, (kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...);
#else
  return __builtin_shuffle(x, y, Bits<V>{(kFirst + kLane / 2 + kLane % 2 * sizeof...(kLane))...});
#endif
}

template <class V, int kSide>
GD_FN void transpose(V (&square)[kSide]) {
  GD_UNROLL(4)
  for (int round = 1; round < kSide; round *= 2) {
    V next[kSide];
    GD_UNROLL(8)
    for (int i = 0; i < kSide / 2; ++i) {
      const V x = square[i], y = square[i + kSide / 2];
      next[2 * i] = interleaved<0>(x, y, std::make_index_sequence<kSide>());
      next[2 * i + 1] = interleaved<kSide / 2>(x, y, std::make_index_sequence<kSide>());
    }
    GD_UNROLL(16)
    for (int i = 0; i < kSide; ++i) square[i] = next[i];
  }
}

// Packs b(k, j) = row(k)[j], for k below `depth` and j below `columns`.
template <class T, class RowAt>
void pack_rows(const RowAt& row, int64_t depth, int64_t columns, Sums<T>* panel) {
  for (int64_t k = 0; k < depth; k += kPerWord<T>) {
    const T *first = row(k), *second = kPerWord<T> == 2 && k + 1 < depth ? row(k + 1) : nullptr;
    int64_t column = 0;
    for (; column + kLanes<T> <= columns; column += kLanes<T>) {
      *panel++ = words_across<T>({column, kLanes<T>}, first, second);
    }
    if (column < columns) *panel++ = words_across(lanes_from<T>(column, columns), first, second);
  }
}

// Packs b(k, j) = matrix[j][k].
template <class T>
__attribute__((noinline)) void pack_columns(Matrix<const T> matrix, int64_t depth, int64_t columns,
                                            Sums<T>* panel) {
  const int64_t vectors = ceil_div(columns, kLanes<T>), words = ceil_div(depth, kPerWord<T>);
  for (int64_t v = 0; v < vectors; ++v) {
    for (int64_t word = 0; word < words; word += kLanes<T>) {
      Sums<T> square[kLanes<T>];
      GD_UNROLL(16)
      for (int i = 0; i < kLanes<T>; ++i) {
        const int64_t j = v * kLanes<T> + i;
        square[i] = j < columns ? words_along(matrix[j], word * kPerWord<T>, depth) : Sums<T>{};
      }
      transpose(square);
      GD_UNROLL(16)
      for (int i = 0; i < kLanes<T>; ++i) {
        if (word + i < words) panel[(word + i) * vectors + v] = square[i];
      }
    }
  }
}

// Writes the words that pair first[i] with second[i], for a sum that runs across the two.
template <class T>
void pair_up(const T* first, const T* second, int64_t count, T* words) {
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    const auto at = lanes_from<T>(i, count);
    at.store(reinterpret_cast<Acc<T>*>(words), words_across(at, first, second));
  }
}

}  // namespace groupdis
