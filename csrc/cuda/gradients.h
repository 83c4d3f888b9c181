// The gradients of a stack's weights and biases, in one launch for all its layers. Many pixels are
// cut into slices, whose sums a second launch adds up. No bit depends on timing.
#pragma once

#include "cuda/tiles.h"
// The next header is written against the Launcher above.
#include "ops/tensors.h"

namespace groupdis {

// A dense layer is a convolution with one tap, whose small side is its output.
template <class T>
struct LayerGradients {
  Planes<const T> small, big;
  bool doubles;  // whether `big` is the gradient, and not `small`
  int side_bits;
  T *weight, *bias;

  // The rest is set by `GradientStack`.
  bool small_packs, big_packs;
  Places places, grad_places;
  Divisor big_chunks, tiles;  // a slice's tiles are the weight's and then the bias's
  uint32_t weight_tiles, slices, weights, values;
  Acc<T>* partial;  // (slices, values), unless there is one slice
  uint32_t blocks[2];

  GD_FN void finish(uint32_t index, Acc<T> sum) const {
    (index < weights ? weight[index] : bias[index - weights]) = T(sum);
  }

  // Calls body(place, 1) for a member's share of a slice, and pads that with body(place, 0). With
  // no branch between them, the loads of several calls overlap.
  template <class Body>
  __device__ __forceinline__ void each(const Places& all, uint32_t slice, const Body& body) const {
    const uint32_t size = (all.count + slices - 1) / slices;
    const uint32_t end = lesser(all.count, (slice + 1) * size);
    GD_UNROLL(1)
    for (uint32_t first = slice * size; first < end; first += 4 * kSumTeam) {
      GD_UNROLL(4)
      for (int k = 0; k < 4; ++k) {
        const uint32_t i = first + k * kSumTeam + threadIdx.x % kSumTeam;
        body(all[i < end ? i : first], Acc<T>(i < end));
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void add_pixels(Acc<T>* sums, const Planes<const T>& grad,
                                             uint32_t slice, int32_t first) const {
    each(grad_places, slice, [&](Place at, Acc<T> counts) {
      Acc<T> chunk[kCount];
      load_chunk<false>(chunk, grad, grad[at], 0, first);
      GD_UNROLL(8)
      for (int i = 0; i < kCount; ++i) sums[i] += counts * chunk[i];
    });
  }

  template <int kSmall, int kBig>
  __device__ __forceinline__ void sum_tile(uint32_t block) const {
    using A = Acc<T>;
    constexpr int kShare = kSmall * kBig / kSumTeam;
    uint32_t slice = block * kBlockTiles + threadIdx.x / kSumTeam;
    uint32_t tile = tiles.take_from(slice);
    const bool of_bias = tile >= weight_tiles;
    const int32_t bias_chunk = doubles ? kBig : kSmall;
    const int32_t first_bias = (tile - weight_tiles) * bias_chunk;
    const int32_t first_big = big_chunks.take_from(tile) * kBig;
    const int32_t tap = tile % (1 << 2 * side_bits), first_small = (tile >> 2 * side_bits) * kSmall;
    A sums[kSmall * kBig] = {};
    if (of_bias && doubles) add_pixels<kBig>(sums, big, slice, first_bias);
    if (of_bias && !doubles) add_pixels<kSmall>(sums, small, slice, first_bias);
    if (!of_bias) {
      const int32_t border = side_bits > 0;
      const int32_t down = (tap >> side_bits) - border, across = tap % (1 << side_bits) - border;
      each(places, slice, [&](Place at, Acc<T> counts) {
        const Place under{at.image, 2 * at.y + down, 2 * at.x + across};
        const bool there = big.has(under);
        A a[kSmall], b[kBig];
        load_chunk<false>(a, small, small[at], 0, first_small);
        load_chunk<false>(b, big, big[{at.image, under.y * there, under.x * there}], 0, first_big);
        GD_UNROLL(64)
        for (int i = 0; i < kSmall * kBig; ++i)
          sums[i] += a[i / kBig] * (b[i % kBig] * (counts * there));
      });
    }
    deal_sums<kSmall * kBig>(sums, ~0u);
    GD_UNROLL(8)
    for (int i = 0; i < kShare; ++i) {
      const int32_t own = threadIdx.x % kSumTeam * kShare + i;
      const int32_t s = first_small + own / kBig, b = first_big + own % kBig;
      const uint32_t index =
          of_bias ? weights + first_bias + own : ((s << 2 * side_bits) + tap) * big.channels + b;
      const bool inside =
          of_bias ? own < bias_chunk && index < values : s < small.channels && b < big.channels;
      if (!inside || slice >= slices) continue;
      partial ? void(partial[int64_t{slice} * values + index] = sums[i]) : finish(index, sums[i]);
    }
  }

  __device__ __forceinline__ void add_slices(uint32_t block) const {
    const uint32_t own = block * kBlockTiles + threadIdx.x / kSumTeam;
    const uint32_t index = lesser(own, values - 1), member = threadIdx.x % kSumTeam;
    Acc<T> sum = 0;
    GD_UNROLL(8)
    for (int64_t slice = member; slice < slices; slice += kSumTeam) {
      sum += partial[slice * values + index];
    }
    sum = warp_merge(sum, kSumTeam, [](auto a, auto b) { return a + b; });
    if (member == 0 && own < values) finish(index, sum);
  }
};

template <class T>
struct SomeGradients {
  static constexpr int kMost = 6;
  LayerGradients<T> layers[kMost];
};

template <class T, int kPass>
__global__ void __launch_bounds__(kTileThreads, 3)
    sum_gradients(const __grid_constant__ SomeGradients<T> some) {
  uint32_t block = blockIdx.x, i = 0;
  while (block >= some.layers[i].blocks[kPass]) block -= some.layers[i++].blocks[kPass];
  const LayerGradients<T>& layer = some.layers[i];
  if constexpr (kPass == 1) {
    layer.add_slices(block);
  } else {
    with_chunks<T>(layer.small_packs, layer.big_packs, [&](auto small, auto big) {
      layer.template sum_tile<decltype(small)::value, decltype(big)::value>(block);
    });
  }
}

// Collects the layers of a stack, and launches them when it is full or told to.
template <class T>
class GradientStack {
 public:
  GradientStack(Call& call, int64_t images) : call_(call), images_(images) {}

  void add(LayerGradients<T> layer) {
    constexpr int64_t kFewestPixels = 128, kMostSlices = 256, kTilesToFillDevice = 1 << 14;
    const Planes<const T>&small = layer.small, &big = layer.big,
                       &grad = layer.doubles ? big : small;
    const int64_t taps = 1 << 2 * layer.side_bits, weights = taps * small.channels * big.channels;
    STD_TORCH_CHECK(weights < 1 << 30, "groupdis: too many weights");
    layer.small_packs = small.packs(), layer.big_packs = big.packs();
    layer.places = {images_, small.height, small.width};
    layer.grad_places = {images_, grad.height, grad.width};
    layer.weights = weights, layer.values = weights + grad.channels;
    with_chunks<T>(layer.small_packs, layer.big_packs, [&](int of_small, int of_big) {
      const int64_t chunks[] = {ceil_div(small.channels, of_small), ceil_div(big.channels, of_big)};
      layer.big_chunks = Divisor(chunks[1]);
      layer.weight_tiles = taps * chunks[0] * chunks[1];
      layer.tiles = Divisor(layer.weight_tiles + chunks[layer.doubles]);
    });
    const int64_t tiles = layer.tiles.value, most = lesser(kMostSlices, kTilesToFillDevice / tiles);
    layer.slices = greater(1, lesser(layer.places.count / kFewestPixels, most));
    layer.partial = call_.scratch<Acc<T>>(layer.slices > 1 ? layer.slices : 0, layer.values).data;
    blocks_[0] += layer.blocks[0] = ceil_div(layer.slices * tiles, kBlockTiles);
    blocks_[1] += layer.blocks[1] = layer.partial ? ceil_div(layer.values, kBlockTiles) : 0;
    some_.layers[count_++] = layer;
    if (count_ == some_.kMost) launch();
  }

  void launch() {
    if (blocks_[0]) call_.run(sum_gradients<T, 0>, blocks_[0], kTileThreads, some_);
    if (blocks_[1]) call_.run(sum_gradients<T, 1>, blocks_[1], kTileThreads, some_);
    count_ = blocks_[0] = blocks_[1] = 0;
  }

 private:
  Call& call_;
  int64_t images_;
  SomeGradients<T> some_{};
  unsigned count_ = 0, blocks_[2] = {};
};

}  // namespace groupdis
