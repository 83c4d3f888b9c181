// Lists rows group by group, and launches reductions over that list.
//
// The list is one int64 tensor, Segments::order followed by Segments::offsets, which the backward
// pass reuses. With `num_groups` negative, ids are any integers and there is room for a group per
// row, so that the tensor's size never depends on values that lie on the device.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "math/segments.h"
#include "ops/tensors.h"

namespace groupdis {

// A counting sort of ids in [lowest, lowest + groups).
inline void index_by_counting(const int64_t* ids, int64_t rows, int64_t lowest, int64_t groups,
                              int64_t* order, int64_t* offsets) {
  std::fill_n(offsets, groups + 1, 0);
  // Batches usually come with each group's rows together and in order.
  if (std::is_sorted(ids, ids + rows)) {
    for (int64_t i = 0; i < rows; ++i) order[i] = i, offsets[ids[i] - lowest + 1] = i + 1;
    for (int64_t g = 0; g < groups; ++g) offsets[g + 1] = greater(offsets[g], offsets[g + 1]);
    return;
  }
  int64_t* next = offsets + 1;  // group g's next free position, which ends as offsets[g + 1]
  for (int64_t i = 0; i < rows; ++i) ++next[ids[i] - lowest];
  for (int64_t g = 0, start = 0; g < groups; ++g) start += std::exchange(next[g], start);
  for (int64_t i = 0; i < rows; ++i) order[next[ids[i] - lowest]++] = i;
}

// Writes the order into the start of `index`, and returns the sorted ids.
template <class Call>
const int64_t* sort_ids(Call& call, const Tensor& ids, Tensor& index) {
  const int64_t rows = ids.numel();
  if (rows <= (Call::kOnHost ? 256 : 4096)) {
    const int64_t* given = call.template flat<int64_t>(ids, rows);
    float* descents = nullptr;
    if constexpr (!Call::kOnHost) {  // which cannot look at the ids to choose a kernel
      descents = call.template scratch<float>(1, 1).data;
      call.template reduce<float>(1, rows, 2, CountDescents{given, rows, descents});
    }
    int64_t* sorted = call.template scratch<int64_t>(1, rows).data;
    int64_t* order = call.template dense<int64_t>(index, index.numel());
    call.template map<float>(rows, 1, rows, SortByRank{given, descents, rows, order, sorted});
    return sorted;
  }
  call.flush();
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  std::array<StableIValue, 4> stack{from(ids), from(std::optional<bool>(true)), from(int64_t{0}),
                                    from(false)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::sort", "stable", stack.data(), TORCH_ABI_VERSION));
  const Tensor sorted = call.keep(to<Tensor>(stack[0])), positions = to<Tensor>(stack[1]);
  Tensor order = torch::stable::narrow(index, 0, 0, rows);
  torch::stable::copy_(order, positions);
  return call.template flat<int64_t>(sorted, rows);
}

inline void index_by_sorting(Call& call, const Tensor& ids, int64_t num_groups, Tensor& index) {
  const int64_t rows = ids.numel();
  const OffsetsFromSorted kernel{sort_ids(call, ids, index), rows, num_groups >= 0,
                                 call.dense<int64_t>(index, index.numel()) + rows};
  call.map<float>(index.numel() - rows, 1, 16, kernel);
}

// The kernels of index_groups.
template <class IdError>
using Indexing = Kernels<CheckIds<IdError>, CountDescents, SortByRank, OffsetsFromSorted>;

template <class IdError>
Tensor index_groups(Call& call, const Tensor& groups, int64_t rows, int64_t num_groups) {
  STD_TORCH_CHECK(groups.dim() == 1, "groupdis: expected one id per row");
  const int64_t* ids = call.flat<int64_t>(groups, rows);
  const int64_t slots = num_groups < 0 ? rows : num_groups;
  if (num_groups >= 0) call.check_ids<IdError>(ids, rows, num_groups);
  Tensor index = call.empty<int64_t>({rows + slots + 1}, {1});
  if constexpr (Call::kOnHost) {
    int64_t lowest = 0, highest = 0;
    if (num_groups < 0 && rows > 0) {
      lowest = highest = ids[0];
      for (int64_t i = 1; i < rows; ++i) {
        lowest = lesser(lowest, ids[i]), highest = greater(highest, ids[i]);
      }
    }
    if (rows == 0 || uint64_t(highest) - uint64_t(lowest) < uint64_t(slots)) {
      int64_t* order = static_cast<int64_t*>(index.data_ptr());
      index_by_counting(ids, rows, lowest, slots, order, order + rows);
      return index;
    }
  }
  index_by_sorting(call, groups, num_groups, index);
  return index;
}

inline Segments read_segments(Call& call, const Tensor& index, int64_t rows) {
  STD_TORCH_CHECK(index.numel() > rows, "groupdis: wrong index");
  const int64_t* order = call.flat<int64_t>(index, index.numel());
  int bits = 6;
  while (int64_t{4} << 2 * bits < rows) ++bits;
  // A small batch is not worth the launches for tiles.
  const int64_t tiles = rows > 256 ? rows >> bits : 0;
  return {order, order + rows, rows, index.numel() - rows - 1, tiles, bits};
}

// `cost` is that of merging one member, in additions.
template <class A, class Rule>
void reduce_segments(const Call& call, const SegmentReduction<A, Rule>& reduction, int64_t cost) {
  const Segments& segments = reduction.segments;
  call.map<A>(segments.tiles, reduction.width, cost << segments.tile_bits,
              ReduceTiles<A, Rule>{reduction});
  call.map<A>(segments.groups, reduction.width,
              cost * (1 + segments.rows / greater(segments.groups, 1)),
              ReduceGroups<A, Rule>{reduction});
}

}  // namespace groupdis
