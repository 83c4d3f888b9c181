// CUDA's `row`. It is run by a team of adjacent threads, whose size is a power of two.
#pragma once

#include "cuda/lanes.h"

namespace groupdis {

constexpr int kWarp = 32, kMostThreads = 512;

template <class A>
__device__ __forceinline__ A exchanged(unsigned members, A value, int distance) {
  return __shfl_xor_sync(members, value, distance);
}

template <class V>
__device__ __forceinline__ Pair<V> exchanged(unsigned members, Pair<V> value, int distance) {
  return {exchanged(members, value.low, distance), exchanged(members, value.high, distance)};
}

// The threads of this one's team, within its warp.
__device__ __forceinline__ unsigned team_mask(int team) {
  return (~0u >> (kWarp - team)) << (threadIdx.x % kWarp & -team);
}

// Merges the values of a team within a warp, in a fixed order. Every member must call it.
template <class V, class Merge>
__device__ __forceinline__ V warp_merge(V value, int team, const Merge& merge) {
  const unsigned members = team_mask(team);
  for (int distance = team / 2; distance > 0; distance /= 2) {
    value = merge(value, exchanged(members, value, distance));
  }
  return value;
}

// The same for a team of any size.
template <class A, class Merge>
__device__ __forceinline__ A team_merge(A value, int team, const Merge& merge) {
  value = warp_merge(value, team < kWarp ? team : kWarp, merge);
  if (team <= kWarp) return value;
  // A team of several warps is a whole block, so all of the block reaches these barriers.
  __shared__ A of_warps[kMostThreads / kWarp];
  __syncthreads();  // the previous result has been read
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();  // this one has been written
  value = of_warps[0];
  for (int warp = 1; warp < team / kWarp; ++warp) value = merge(value, of_warps[warp]);
  return value;
}

// If `packed`, a thread takes kPack columns at a time, and only those left over go singly.
template <class A, int kPack = 1>
struct CudaRow {
  using Value = A;
  int64_t index;
  int first, step, team;
  bool packed = false;

  template <class Body>
  GD_FN void each(int64_t width, const Body& body) const {
    int64_t in_packs = 0;
    if constexpr (kPack > 1) {
      in_packs = packed ? width & -kPack : 0;
      for (int64_t column = first * kPack; column < in_packs; column += step * kPack) {
        body(PackedLanes<A, kPack>{column});
      }
    }
    for (int64_t column = in_packs + first; column < width; column += step) body(Lane<A>{column});
  }

  template <class Body>
  GD_FN A sum(int64_t width, const Body& body) const {
    return merged(width, body, 0, [](A a, A b) { return a + b; });
  }

  template <class Body>
  GD_FN A largest(int64_t width, const Body& body) const {
    return merged(width, body, -INFINITY, [](A a, A b) { return at_least(a, b); });
  }

  template <class Body, class Merge>
  GD_FN A merged(int64_t width, const Body& body, A result, const Merge& merge) const {
    each(width, [&](auto at) { result = merge(result, folded(body(at), merge)); });
#if defined(__CUDA_ARCH__) || !defined(__CUDACC__)
    result = team_merge(result, team, merge);
#endif
    return result;
  }

  GD_FN Lane<A> column(int64_t number) const { return {number}; }
  GD_FN bool leads() const { return first == 0; }
  GD_FN void expect(const void*, int64_t) const {}  // other warps hide the wait
};

// A team of at most `most` threads for `width` columns has 2^bits members.
inline int team_bits(int64_t width, int most) {
  int bits = 0;
  while (1 << bits < lesser(width, most)) ++bits;
  return bits;
}

}  // namespace groupdis
