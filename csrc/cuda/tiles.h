// What the products of narrow layers share. A team of threads splits the terms of a tile of sums,
// which each member keeps in registers. Operands come straight from the caches.
#pragma once

#include "cuda/launch.h"
#include "math/convolutions.h"

namespace groupdis {

constexpr int kSumTeam = 8, kTileThreads = 128, kBlockTiles = kTileThreads / kSumTeam;

// Channels go in chunks: of 8 if they can be loaded 16 bytes at a time, and otherwise of 4.
constexpr int kPacked = 8, kLoose = 4;

// Divides numbers below 2^31 with a multiplication (Granlund and Montgomery 1994).
struct Divisor {
  uint32_t value = 1, magic = 1;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor) {
    while (int64_t{1} << shift < divisor) ++shift;
    magic = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  // Returns the remainder, and leaves the quotient in `number`.
  GD_FN int32_t take_from(uint32_t& number) const {
    uint32_t high;
    multiply_wide(number, magic, high);
    const uint32_t quotient = (high + number) >> shift, rest = number - quotient * value;
    number = quotient;
    return rest;
  }
};

struct Place {
  uint32_t image;
  int32_t y, x;
};

// Numbers the pixels of a batch.
struct Places {
  uint32_t count = 0;
  Divisor height, width;

  Places() = default;
  Places(int64_t images, int64_t height, int64_t width)
      : count(images * height * width), height(height), width(width) {}

  GD_FN Place operator[](uint32_t number) const {
    const int32_t x = width.take_from(number), y = height.take_from(number);
    return {number, y, x};
  }
};

template <class T>
struct Planes {
  T* data;
  int64_t image;           // from one image to the next
  int32_t pixel, channel;  // the same for these
  int32_t channels, height, width;

  GD_FN int32_t step(int32_t down, int32_t across) const { return (down * width + across) * pixel; }
  GD_FN T* operator[](Place at) const { return data + at.image * image + step(at.y, at.x); }

  GD_FN bool has(Place at) const {
    return uint32_t(at.y) < uint32_t(height) && uint32_t(at.x) < uint32_t(width);
  }

  bool packs() const {
    return channel == 1 && channels % kPacked == 0 && is_aligned(Matrix<T>{data, image});
  }
};

template <class T>
Planes<T> planes_of(Images<T> images) {
  const Level level = images.level;
  const int32_t channels = level.channels, height = level.height, width = level.width;
  const int32_t pixel = images.planar ? 1 : channels, channel = images.planar ? height * width : 1;
  return {images.data, level.values(), pixel, channel, channels, height, width};
}

// Each row is an image of one pixel.
template <class T>
Planes<T> planes_of(Matrix<T> rows, int32_t width) {
  return {rows.data, rows.stride, width, 1, width, 1, 1};
}

// A pack that is not there is read from here, so that no branch keeps loads from overlapping.
alignas(kPackBytes) static __device__ uint32_t zero_pack[kPacked] = {};

// Reads the channels from `first` on of base[pixel], or zeros unless it is `there`. Past the last
// channel come zeros if `kEnds`, and otherwise whatever is quickest. Sums of 32-bit offsets take
// half the instructions that those of pointers do.
template <bool kEnds, class T, int kCount>
__device__ __forceinline__ void load_chunk(Acc<T> (&values)[kCount], const Planes<const T>& planes,
                                           const T* base, uint32_t pixel, int32_t first,
                                           bool there = true) {
  if constexpr (kCount == kPacked) {
    using Pack = PackedLanes<Acc<T>, kPacked>;
    const T* from = there ? base + (pixel + first) : reinterpret_cast<const T*>(zero_pack);
    Pack::scatter(Pack{0}.load(from), [&](int i, Acc<T> value) { values[i] = value; });
  } else {
    GD_UNROLL(4)
    for (int i = 0; i < kCount; ++i) {
      const bool inside = first + i < planes.channels;
      const uint32_t offset = pixel + (inside ? first + i : 0) * planes.channel;
      values[i] = there && (inside || !kEnds) ? base[offset] : T{};
    }
  }
}

// Adds up a team's `sums` in a fixed order. Member m is left with the m-th eighth of the totals, at
// the start of its array. `members` marks the threads of the warp that call this together.
template <int kCount, int kDistance = kSumTeam / 2, class A>
__device__ __forceinline__ void deal_sums(A* sums, unsigned members) {
  if constexpr (kDistance > 0) {
    const bool upper = threadIdx.x & kDistance;
    GD_UNROLL(32)
    for (int i = 0; i < kCount / 2; ++i) {
      const A low = sums[i], high = sums[i + kCount / 2];
      sums[i] = (upper ? high : low) + exchanged(members, upper ? low : high, kDistance);
    }
    deal_sums<kCount / 2, kDistance / 2>(sums, members);
  }
}

// Calls body(small, big) with the two sides' chunks as constants. To spare the build, only the
// types of training have packs, and the big side only beside a small one that has them.
template <class T, class Body>
GD_FN void with_chunks(bool small_packs, bool big_packs, const Body& body) {
  using Packed = std::integral_constant<int, kPacked>;
  using Loose = std::integral_constant<int, kLoose>;
  if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) {
    if (small_packs) return big_packs ? body(Packed{}, Packed{}) : body(Packed{}, Loose{});
  }
  body(Loose{}, Loose{});
}

}  // namespace groupdis
