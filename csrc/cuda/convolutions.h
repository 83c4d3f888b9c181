// Narrow convolutions on CUDA, each one launch with its bias and activation. At such widths, cuDNN
// spends its time on padding channels and on further launches. Wide layers are left to it.
#pragma once

#include <vector>

#include "cuda/gradients.h"

namespace groupdis {

// A product from big images to small ones, or `up`. A layer's backward pass goes the other way.
template <class T>
struct Convolution {
  Planes<const T> in, weight;
  Planes<T> out;
  Activation<Acc<T>> activation;
  // The tape's layout is that of the last two. Forward, `kept` takes the activation's input.
  // Backward there is no bias, `saved` is that input, and `kept` takes the activation's output.
  const T *bias, *saved;
  T* kept;

  // The rest is set by `convolve`.
  Places places;  // going up, only those with one parity of row and column, which share weights
  Divisor out_chunks;
  int chunk_bits;  // so many bits of a member's number choose its chunks, and the others its taps

  // Takes the sums of a pixel's channels from `first` on. All loads come before the first store.
  template <int kCount>
  __device__ __forceinline__ void finish(Place at, int32_t first, const Acc<T>* sums) const {
    const int32_t taped = at.image * out.image + (at.y * out.width + at.x) * out.channels + first;
    const T* given = bias ? bias + first : saved ? saved + taped : nullptr;
    Acc<T> x[kCount];
    GD_UNROLL(4)
    for (int i = 0; i < kCount; ++i) x[i] = given && first + i < out.channels ? given[i] : T{};
    T* results = out[at] + first * out.channel;
    GD_UNROLL(4)
    for (int i = 0; i < kCount; ++i) {
      if (bias) x[i] += sums[i];
      const auto [value, slope] = activation(x[i]);
      if (first + i >= out.channels) break;
      if (kept) kept[taped + i] = T(bias ? x[i] : value);
      results[i * out.channel] = T(bias ? value : sums[i] * slope);
    }
  }
};

constexpr int kTilePixels = 4;

template <class T, int kSmall, int kBig, bool kUp>
__global__ void __launch_bounds__(kTileThreads, 3)
    convolve_tiles(const __grid_constant__ Convolution<T> job) {
  using A = Acc<T>;
  constexpr int kIn = kUp ? kSmall : kBig, kOut = kUp ? kBig : kSmall, kSide = kUp ? 2 : 4;
  const int member = threadIdx.x % kSumTeam, odd_y = blockIdx.y / 2, odd_x = blockIdx.y % 2;
  uint32_t run = blockIdx.x * kBlockTiles + threadIdx.x / kSumTeam;
  const int32_t first_out = job.out_chunks.take_from(run) * kOut;
  Place corners[kTilePixels];
  uint32_t windows[kTilePixels];
  GD_UNROLL(4)
  for (int r = 0; r < kTilePixels; ++r) {
    const auto [image, y, x] = job.places[lesser(run * kTilePixels + r, job.places.count - 1)];
    corners[r] = {image, kUp ? y - 1 + odd_y : 2 * y - 1, kUp ? x - 1 + odd_x : 2 * x - 1};
    windows[r] = image * uint32_t(job.in.image) + job.in.step(corners[r].y, corners[r].x);
  }

  A sums[kTilePixels * kOut] = {};
  const int bits = job.chunk_bits;
  GD_UNROLL(1)
  for (int tap = member >> bits; tap < kSide * kSide; tap += kSumTeam >> bits) {
    const int down = tap / kSide, across = tap % kSide;
    const uint32_t taps = kUp ? job.weight.step(3 - odd_y - 2 * down, 3 - odd_x - 2 * across)
                              : job.weight.step(down, across);
    GD_UNROLL(1)
    for (int32_t first = member % (1 << bits) * kIn; first < job.in.channels;
         first += kIn << bits) {
      A in[kTilePixels][kIn];
      GD_UNROLL(4)
      for (int r = 0; r < kTilePixels; ++r) {
        const Place at{corners[r].image, corners[r].y + down, corners[r].x + across};
        load_chunk<true>(in[r], job.in, job.in.data, windows[r] + job.in.step(down, across), first,
                         job.in.has(at));
      }
      GD_UNROLL(8)
      for (int s = 0; s < kSmall; ++s) {
        uint32_t small = (kUp ? first : first_out) + s;
        if (kSmall == kLoose && small >= (kUp ? job.in.channels : job.out.channels)) small = 0;
        A weights[kBig];
        load_chunk<false>(weights, job.weight, job.weight.data,
                          taps + small * uint32_t(job.weight.image), kUp ? first_out : first);
        GD_UNROLL(32)
        for (int i = 0; i < kBig * kTilePixels; ++i) {
          const int b = i / kTilePixels, r = i % kTilePixels;
          sums[r * kOut + (kUp ? b : s)] += in[r][kUp ? s : b] * weights[b];
        }
      }
    }
  }

  constexpr int kShare = kTilePixels * kOut / kSumTeam;
  deal_sums<kTilePixels * kOut>(sums, ~0u);
  const uint32_t pixel = run * kTilePixels + member * kShare / kOut;
  Place at = job.places[pixel];
  if (kUp) at = {at.image, 2 * at.y + odd_y, 2 * at.x + odd_x};
  if (pixel >= job.places.count || !job.out.has(at)) return;
  job.template finish<kShare>(at, first_out + member * kShare % kOut, sums);
}

template <class T>
void convolve(Call& call, Convolution<T> job, int64_t images) {
  const Planes<T>& out = job.out;
  const bool up = out.height > job.in.height;
  const int64_t largest = greater(images * greater(out.image, job.in.image),
                                  16 * out.channels * int64_t{job.in.channels});
  STD_TORCH_CHECK(largest < 1 << 30, "groupdis: too many values for one convolution");
  job.places = {images, ceil_div(out.height, 1 + up), ceil_div(out.width, 1 + up)};
  const bool small_packs = up ? job.in.packs() : out.channels % kPacked == 0;
  const bool big_packs = job.weight.packs() && (up || job.in.packs());
  with_chunks<T>(small_packs, big_packs, [&](auto small, auto big) {
    constexpr int kSmall = decltype(small)::value, kBig = decltype(big)::value;
    const int64_t in_chunks = ceil_div(job.in.channels, up ? kSmall : kBig);
    job.chunk_bits = up;  // there are only four taps to share
    while (2 << job.chunk_bits <= kSumTeam && in_chunks % (2 << job.chunk_bits) == 0) {
      ++job.chunk_bits;
    }
    job.out_chunks = Divisor(ceil_div(out.channels, up ? kBig : kSmall));
    const int64_t tiles = ceil_div(job.places.count, kTilePixels) * job.out_chunks.value;
    call.run(up ? convolve_tiles<T, kSmall, kBig, true> : convolve_tiles<T, kSmall, kBig, false>,
             dim3(ceil_div(tiles, kBlockTiles), up ? 4 : 1), kTileThreads, job);
  });
}

// The gradient of the last activation's input. A launch row is a pixel.
template <class T>
struct ThroughActivation {
  Places places;
  Planes<const T> grad;
  Matrix<const T> saved;
  Activation<Acc<T>> activation;
  Matrix<T> out;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const T* given = grad[places[row.index]];
    row.each(grad.channels, [&](Lane<Acc<T>> at) {
      const Acc<T> slope = activation(at.load(saved[row.index])).slope;
      at.store(out[row.index], Acc<T>(given[at.column * grad.channel]) * slope);
    });
  }
};

template <class T>
Images<T> spare_images(Call& call, int64_t count, Level level) {
  return {call.scratch<T>(count, level.values()).data, level};
}

template <class T>
void convolutions_forward(Call& call, const Tensor& x, std::vector<ConvolutionLayer<T>>& layers,
                          Images<const T> in, Images<T> result) {
  const int64_t count = x.size(0);
  for (const ConvolutionLayer<T>& layer : layers) {
    const Images<T> out =
        &layer == &layers.back() ? result : spare_images<T>(call, count, layer.out);
    convolve<T>(call,
                {planes_of(in), planes_of(layer.weight), planes_of(out), layer.activation,
                 layer.bias, nullptr, layer.saved},
                count);
    in = {out.data, out.level};
  }
}

template <class T, class MakeRoom>
void convolutions_backward(Call& call, const Tensor& x, std::vector<ConvolutionLayer<T>>& layers,
                           Images<const T> grad, Images<const T> in, Images<T> grad_x,
                           bool for_parameters, const MakeRoom& make_room) {
  const int64_t count = x.size(0);
  if (const ConvolutionLayer<T>& last = layers.back(); last.saved) {
    const auto [channels, height, width] = last.out;
    const Images<T> out = spare_images<T>(call, count, last.out);
    call.map<Acc<T>>(count * height * width, channels, 8,
                     ThroughActivation<T>{{count, height, width},
                                          planes_of(grad),
                                          {last.saved, channels},
                                          last.activation,
                                          {out.data, channels}});
    grad = {out.data, out.level};
  }
  if (for_parameters) make_room();
  GradientStack<T> gradients(call, count);
  for (size_t i = layers.size(); i-- > 0;) {
    const ConvolutionLayer<T>& layer = layers[i];
    const Images<T> below = i > 0 ? spare_images<T>(call, count, layer.in) : grad_x;
    Convolution<T> job{planes_of(grad), planes_of(layer.weight), planes_of(below)};
    if (i > 0) {
      job.activation = layers[i - 1].activation, job.saved = layers[i - 1].saved;
      job.kept = spare_images<T>(call, for_parameters ? count : 0, layer.in).data;
    }
    if (below) convolve(call, job, count);
    if (for_parameters) {
      const Planes<const T> values = planes_of(i > 0 ? Images<const T>{job.kept, layer.in} : in);
      const bool up = layer.doubles();
      gradients.add(
          {up ? values : job.in, up ? job.in : values, up, 2, layer.grad_weight, layer.grad_bias});
    }
    grad = {below.data, below.level};
  }
  gradients.launch();
}

}  // namespace groupdis
