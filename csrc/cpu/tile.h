// The register tile that makes every product on the CPU: out[i][j] = sum over k of a(i, k) b(k, j).
//
// `a` is read where it lies, one word at a time, through two tables of offsets. That serves a
// matrix, its transpose and the windows of an image alike, so nothing is unfolded. `b` comes packed
// as a panel, whose columns lie across the lanes. A word holds one value, or two bfloat16 values
// of consecutive k. Each sum runs in the order of k, whatever the tile's shape.
#pragma once

#include <utility>

#include "cpu/pairs.h"

namespace groupdis {

template <class T>
constexpr int kPerWord = sizeof(Acc<T>) / sizeof(T);

template <class T>
constexpr int kLanes = Lanes<Acc<T>>::kWidth;

template <class T>
using Sums = Vector<Acc<T>>;

// A tile is at most this many vectors wide. Its sums take three quarters of the registers.
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;

// Twelve row pointers are all that x86 has registers for.
constexpr int tile_rows(int vectors) { return vectors == 1 ? 12 : 6 * kTileVectors / vectors; }

constexpr int kWholeTiles = 24;  // rows that every shape of tile divides

template <class T>
constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// Words of a panel that stay in the first-level cache.
constexpr int kBlockDepth = kVectorBytes == 64 ? 128 : 256;

template <class T>
GD_FN Sums<T> broadcast_word(const T* from) {
  Acc<T> word;
  memcpy(&word, from, sizeof word);
  return splat<Sums<T>>(word);
}

template <class T>
GD_FN Sums<T> multiply_add(Sums<T> sum, Sums<T> a, Sums<T> b) {
#ifdef __AVX512BF16__
  if constexpr (kPerWord<T> == 2) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#endif
  return sum + a * b;
}

// Words [begin, end) of a sum. One that `starts_block` is summed apart from what came before, since
// the rounding error of a running sum grows with its length.
struct Stretch {
  int64_t begin, end;
  bool starts_block = false;
};

// A column of tiles: `rows` rows of `a` against one panel.
template <class T>
struct Sweep {
  const T* a;
  const int64_t *a_rows, *a_steps;  // word k of row i starts at a[a_rows[i] + a_steps[k]]
  int64_t rows;
  const Stretch* stretches;  // the words that are summed
  int64_t stretch_count;
  const Sums<T>* panel;  // (words, vectors)
  int vectors;
  // Vector v of row i goes to out[out_rows[i] + out_halves[2 * v]]. A panel of one vector sends
  // its second half to out_halves[1]. Rows are written in order, and always in whole vectors.
  Acc<T>* out;
  const int64_t *out_rows, *out_halves;
  bool add;  // to what is in `out`

  void run() const {
    if constexpr (kTileVectors == 4) {
      if (vectors == 4) return tiles<4>();
      if (vectors == 3) return tiles<3>();
    }
    vectors == 2 ? tiles<2>() : tiles<1>();
  }

 private:
  template <int kVectors>
  __attribute__((noinline)) void tiles() const {
    constexpr int kRows = tile_rows(kVectors);
    int64_t first = 0;
    for (; 2 * (rows - first) > kRows; first += kRows) tile<kRows, kVectors>(first);
    if (first < rows) tile<kRows / 2, kVectors>(first);
  }

  template <int kRows, int kVectors>
  GD_FN void tile(int64_t first) const {
    const T* row[kRows];
    GD_UNROLL(12)
    for (int i = 0; i < kRows; ++i) row[i] = a + a_rows[lesser(first + i, rows - 1)];
    Sums<T> sums[kRows][kVectors] = {};
    Sums<T> blocks[kRows * kVectors];  // the sum of those that have ended
    bool blocked = false;
    const Stretch* stretch = stretches;
    do {
      if (stretch->starts_block) {
        GD_UNROLL(24)
        for (int i = 0; i < kRows * kVectors; ++i) {
          const Sums<T> block = std::exchange(sums[i / kVectors][i % kVectors], Sums<T>{});
          blocks[i] = blocked ? blocks[i] + block : block;
        }
        asm("" : "+m"(blocks));  // they stay in memory, since the sums need every register
        blocked = true;
      }
      const Sums<T>* b = panel + stretch->begin * kVectors;
      const int64_t *step = a_steps + stretch->begin, *const end = a_steps + stretch->end;
      do {
        GD_UNROLL(12)
        for (int i = 0; i < kRows; ++i) {
          const Sums<T> word = broadcast_word(row[i] + *step);
          GD_UNROLL(4)
          for (int v = 0; v < kVectors; ++v) sums[i][v] = multiply_add<T>(sums[i][v], word, b[v]);
        }
        b += kVectors;
      } while (++step != end);
    } while (++stretch != stretches + stretch_count);
    if (blocked) {
      GD_UNROLL(24)
      for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] += blocks[i];
    }

    const Sweep own = *this;  // which no store can change
    int64_t columns[kVectors + 1];
    GD_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) columns[v] = out_halves[2 * v];
    columns[kVectors] = out_halves[1];
    GD_UNROLL(12)
    for (int i = 0; i < kRows; ++i) {
      if (first + i >= own.rows) break;
      Acc<T>* to = own.out + own.out_rows[first + i];
      if constexpr (kVectors == 1) {
        const auto parts = halves(sums[i][0], std::make_index_sequence<kLanes<T> / 2>());
        own.put(to + columns[0], parts.low);
        own.put(to + columns[1], parts.high);
      } else {
        GD_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) own.put(to + columns[v], sums[i][v]);
      }
    }
  }

  template <size_t... kLane>
  static GD_FN auto halves(Sums<T> whole, std::index_sequence<kLane...>) {
    using Part = Vector<Acc<T>, sizeof...(kLane)>;
    return Pair<Part>{Part{whole[kLane]...}, Part{whole[sizeof...(kLane) + kLane]...}};
  }

  template <class V>
  GD_FN void put(Acc<T>* to, V value) const {
    if (add) {
      V before;
      memcpy(&before, to, sizeof before);
      value += before;
    }
    memcpy(to, &value, sizeof value);
  }
};

// The offsets 0, stride, 2 * stride and so on.
template <int kCount>
struct Strided {
  int64_t at[kCount];

  explicit Strided(int64_t stride) {
    for (int i = 0; i < kCount; ++i) at[i] = i * stride;
  }
};

}  // namespace groupdis
