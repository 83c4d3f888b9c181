// Reduction over the rows of each group, in a fixed order and without atomics.
//
// Rows are listed group by group and that list is cut into tiles. A first launch reduces every tile
// that lies wholly inside a group. A second gives each group its tiles and its remaining rows. One
// huge group and a group per row are then both spread over all threads, and no running sum is much
// longer than the square root of the number of rows.
#pragma once

#include "math/functions.h"

namespace groupdis {

// The first position in the sorted values[0, count) whose value is not below, or is above, `value`.
template <bool kAbove>
GD_FN int64_t bound(const int64_t* values, int64_t count, int64_t value) {
  int64_t low = 0, high = count;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (kAbove ? values[middle] <= value : values[middle] < value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Counts the ids that are above the next one. It needs an `at` of one column, as CUDA's is.
struct CountDescents {
  const int64_t* ids;
  int64_t rows;
  float* descents;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const float count = row.sum(
        rows - 1, [&](auto at) GD_LAMBDA { return float(ids[at.column] > ids[at.column + 1]); });
    if (row.leads()) *descents = count;
  }
};

// A stable sort for a batch so small that each row can look at all others. Ids that are known to be
// in order stay as they are.
struct SortByRank {
  const int64_t* ids;
  const float* descents;  // null if they were not counted
  int64_t rows;
  int64_t *order, *sorted;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t id = ids[row.index];
    int64_t rank = row.index;
    if (!descents || *descents > 0) {
      rank = 0;
      for (int64_t i = 0; i < rows; ++i) rank += ids[i] < id || (ids[i] == id && i < row.index);
    }
    order[rank] = row.index, sorted[rank] = id;
  }
};

// Writes Segments::offsets from sorted ids. If ids are not known to lie in [0, groups), a group is
// numbered by its first position, and the numbers in between are empty groups.
struct OffsetsFromSorted {
  const int64_t* sorted;
  int64_t rows;
  bool ids_are_numbers;
  int64_t* offsets;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t group = row.index;
    if (ids_are_numbers) {
      offsets[group] = bound<false>(sorted, rows, group);
    } else {
      offsets[group] = group == 0 ? 0 : bound<true>(sorted, rows, sorted[group - 1]);
    }
  }
};

// Positions [begin, end) of one group, of which [tiled_begin, tiled_end) are whole tiles.
struct Span {
  int64_t begin, tiled_begin, tiled_end, end;
};

struct Segments {
  const int64_t* order;    // row numbers, group by group, ascending within a group
  const int64_t* offsets;  // group g has order[offsets[g]] to order[offsets[g + 1] - 1]
  int64_t rows, groups;
  int64_t tiles;
  int tile_bits;  // a tile has 2^tile_bits positions

  GD_FN Span span(int64_t group) const {
    const int64_t begin = offsets[group], end = offsets[group + 1];
    const int64_t first = (begin + (int64_t{1} << tile_bits) - 1) >> tile_bits;
    const int64_t last = lesser(end >> tile_bits, tiles);
    if (first >= last) return {begin, end, end, end};
    return {begin, first << tile_bits, last << tile_bits, end};
  }

  GD_FN int64_t group_at(int64_t position) const {
    return bound<true>(offsets, groups, position) - 1;
  }

  GD_FN bool inside_one_group(int64_t tile) const {
    return offsets[group_at(tile << tile_bits) + 1] >= (tile + 1) << tile_bits;
  }
};

// Tells each row the size of its group and, if wanted, its number. A launch row is a position.
template <class A>
struct DescribeRows {
  Segments segments;
  A *sizes, *numbers;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t group = segments.group_at(row.index), member = segments.order[row.index];
    sizes[member] = A(segments.offsets[group + 1] - segments.offsets[group]);
    if (numbers) numbers[member] = A(group);
  }
};

template <class V, int kSize>
struct State {
  V part[kSize];
};

// A Rule has kSize, the number of running values; empty<V>(); member(at, row), the state of one
// row; expect(row, member, width), to prefetch; merge(a, b); packing(); and
// finish(at, group, span, state).
template <class A, class Rule>
struct SegmentReduction {
  Rule rule;
  Segments segments;
  int64_t width;
  Matrix<A> partial;  // Rule::kSize rows for each tile

  auto packing() const { return rule.packing(); }

  template <class Row, class At, class S>
  GD_FN S add_members(const Row& row, At at, S state, int64_t begin, int64_t end) const {
    // Members lie anywhere, so no hardware prefetcher can guess the next ones.
    constexpr int64_t kAhead = 16;
    const bool first_columns = at.starts_row();
    for (int64_t i = begin; i < end; ++i) {
      if (first_columns && i + kAhead < segments.rows) {
        rule.expect(row, segments.order[i + kAhead], width);
      }
      state = rule.merge(state, rule.member(at, segments.order[i]));
    }
    return state;
  }
};

template <class A, class Rule>
struct ReduceTiles : SegmentReduction<A, Rule> {
  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t tile = row.index;
    const int bits = this->segments.tile_bits;
    if (!this->segments.inside_one_group(tile)) return;
    row.each(this->width, [&](auto at) GD_LAMBDA {
      const auto empty = Rule::template empty<typename decltype(at)::Value>();
      const auto state = this->add_members(row, at, empty, tile << bits, (tile + 1) << bits);
      for (int k = 0; k < Rule::kSize; ++k) {
        at.store(this->partial[tile * Rule::kSize + k], state.part[k]);
      }
    });
  }
};

template <class A, class Rule>
struct ReduceGroups : SegmentReduction<A, Rule> {
  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const Span span = this->segments.span(row.index);
    const int bits = this->segments.tile_bits;
    row.each(this->width, [&](auto at) GD_LAMBDA {
      auto state = Rule::template empty<typename decltype(at)::Value>();
      state = this->add_members(row, at, state, span.begin, span.tiled_begin);
      if (span.tiled_begin < span.end) {
        state = this->add_members(row, at, state, span.tiled_end, span.end);
        for (int64_t tile = span.tiled_begin >> bits; tile < span.tiled_end >> bits; ++tile) {
          decltype(state) tiled;
          for (int k = 0; k < Rule::kSize; ++k) {
            tiled.part[k] = at.load(this->partial[tile * Rule::kSize + k]);
          }
          state = this->rule.merge(state, tiled);
        }
      }
      this->rule.finish(at, row.index, span, state);
    });
  }
};

}  // namespace groupdis
