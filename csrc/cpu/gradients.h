// The gradients of a stack's weights and biases. Each part of the batch has sums of its own, and
// the parts are added up in order, so that no bit depends on which thread took which.
#pragma once

#include "cpu/windows.h"
#include "math/layers.h"
#include "math/segments.h"
#include "ops/tensors.h"

namespace groupdis {

// One layer's sums: the weight's, transposed to (4, 4, C, D), and then the bias's along a line.
// For bfloat16, a word pairs a pixel with the same one in the second half of the images.
template <class T>
class LayerSums {
 public:
  using A = Acc<T>;

  LayerSums(const ConvolutionLayer<T>& layer, int64_t images)
      : layer_(layer),
        big_(layer.big()),
        small_(layer.small()),
        width_(round_up(small_.channels, kLanes<T>)) {
    constexpr int64_t kWord = kPerWord<T>;
    const Layout in = big_.bordered(), out = small_.bordered();
    const int64_t pairs = ceil_div(images, kWord), height = small_.height, width = small_.width;
    taps_ = grid({{4, kWord * in.line}, {4 * big_.channels, kWord}});
    windows_ = grid({{pairs, kWord * in.image},
                     {height, kWord * 2 * in.line},
                     {width, kWord * 2 * big_.channels}});
    pixels_ = grid({{pairs, out.image}, {height, out.line}, {width, small_.channels}});
    out_rows_ = grid({{16 * big_.channels, width_}});
  }

  int64_t size() const { return bias_start() + round_up(layer_.out.line(), kLanes<T>); }

  // Sets `sums`, or adds to them, from the layer's bordered input and gradient. These must have
  // room for an even number of images.
  void take(T* input, T* grad, int64_t count, T* spare, A* sums, bool add) const {
    sum_lines(grad, count, sums + bias_start(), add);
    T *big = layer_.doubles() ? grad : input, *small = layer_.doubles() ? input : grad;
    const int64_t pairs = ceil_div(count, kPerWord<T>);
    if constexpr (kPerWord<T> == 2) {
      if (count % 2) {
        std::fill_n(big + big_.bordered_size(count), big_.bordered().image, T{});
        std::fill_n(small + small_.bordered_size(count), small_.bordered().image, T{});
      }
      pair_up(big, big + pairs * big_.bordered().image, big_.bordered_size(pairs), spare);
      big = spare;
    }
    // Threads that have no part of their own share the four lines of taps of each panel.
    const int64_t panels = ceil_div(small_.channels, kPanelWidth<T>), line = 4 * big_.channels;
    const int64_t work = product_work(count * small_.pixels() * bias_start());
    share_range(4 * panels, work, [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin / 4; 4 * panel < end; ++panel) {
        const Range taps{greater(begin - 4 * panel, 0) * line, lesser(end - 4 * panel, 4) * line};
        sum_pixels(big, small, pairs, panel * kPanelWidth<T>, taps, sums, add);
      }
    });
  }

  int64_t strips() const { return 1 + taps_.size() / kLanes<T>; }

  // Adds up one strip of the parts' sums into the layer's gradients. The last strip is the bias.
  void gather(int64_t strip, Matrix<const A> sums, int64_t parts) const {
    if (strip + 1 == strips()) return gather_bias(sums.from_column(bias_start()), parts);
    const int64_t tap = strip * kLanes<T>;
    for (int64_t d = 0; d < width_; d += kLanes<T>) {
      Sums<T> square[kLanes<T>] = {};
      for (int64_t part = 0; part < parts; ++part) {
        GD_UNROLL(16)
        for (int i = 0; i < kLanes<T>; ++i) {
          square[i] += Lanes<A>{d, kLanes<T>}.load(sums[part] + (tap + i) * width_);
        }
      }
      transpose(square);
      for (int64_t i = 0; i < lesser(kLanes<T>, small_.channels - d); ++i) {
        Lanes<A>{tap, kLanes<T>}.store(layer_.grad_weight + (d + i) * taps_.size(), square[i]);
      }
    }
  }

 private:
  int64_t bias_start() const { return taps_.size() * width_; }

  void sum_pixels(const T* big, const T* small, int64_t pairs, int64_t column, Range taps, A* sums,
                  bool add) const {
    static const Strided<2 * kTileVectors> halves(kLanes<T> / 2);
    const int64_t depth = pairs * small_.pixels(), second = pairs * small_.bordered().image;
    const int64_t block = ceil_div(depth, ceil_div(depth, kBlockDepth));
    const int64_t columns = lesser(kPanelWidth<T>, small_.channels - column);
    const int vectors = ceil_div(columns, kLanes<T>);
    const T* origin = small + small_.bordered().origin + column;
    Sums<T> panel[kBlockDepth * kTileVectors];
    for (int64_t k = 0; k < depth; k += block) {
      const int64_t words = lesser(block, depth - k);
      const auto row = [&](int64_t i) {
        return origin + pixels_[k + i / kPerWord<T>] + i % kPerWord<T> * second;
      };
      pack_rows<T>(row, words * kPerWord<T>, columns, panel);
      const Stretch all{0, words};
      const Sweep<T> sweep{
          big,     &taps_[taps.begin], &windows_[k],           taps.size(), &all,        1, panel,
          vectors, sums + column,      &out_rows_[taps.begin], halves.at,   add || k > 0};
      sweep.run();
    }
  }

  // The lines of the border are zeros, so they may be summed too.
  void sum_lines(const T* grad, int64_t count, A* line, bool add) const {
    const Level level = layer_.out;
    const Matrix<const T> lines{grad + level.bordered().origin, level.bordered().line};
    CpuRow<A>{}.each(level.line(), [&](auto at) GD_LAMBDA {
      const auto sum = sum_rows(at, count * (level.height + 1) - 1,
                                [&](int64_t i) GD_LAMBDA { return at.load(lines[i]); });
      at.store(line, add ? sum + at.load(line) : sum);
    });
  }

  void gather_bias(Matrix<const A> lines, int64_t parts) const {
    const Level level = layer_.out;
    CpuRow<A>{}.each(level.channels, [&](auto at) GD_LAMBDA {
      const auto of_part = [&](int64_t part) GD_LAMBDA {
        const Matrix<const A> pixels{lines[part], level.channels};
        return sum_rows(at, level.width, [&](int64_t x) GD_LAMBDA { return at.load(pixels[x]); });
      };
      at.store(layer_.grad_bias, sum_rows(at, parts, of_part));
    });
  }

  const ConvolutionLayer<T>& layer_;
  Level big_, small_;
  int64_t width_;
  Offsets taps_, windows_, pixels_, out_rows_;
};

template <class T>
class StackSums {
 public:
  using A = Acc<T>;

  explicit StackSums(Call& call) : call_(call) {}

  void prepare(const std::vector<ConvolutionLayer<T>>& layers, int64_t parts, int64_t images) {
    for (const auto& layer : layers) {
      starts_.push_back(starts_.back() + layers_.emplace_back(layer, images).size());
      strips_.push_back(strips_.back() + layers_.back().strips());
    }
    parts_ = parts;
    sums_ = call_.scratch<A>(parts, starts_.back());
  }

  void take(int64_t part, size_t layer, T* input, T* grad, int64_t count, T* spare,
            bool add) const {
    layers_[layer].take(input, grad, count, spare, sums_[part] + starts_[layer], add);
  }

  void gather() const {
    share_range(strips_.back(), parts_ * starts_.back(), [&](int64_t begin, int64_t end) {
      for (int64_t strip = begin; strip < end; ++strip) {
        const size_t i = bound<true>(strips_.data(), strips_.size(), strip) - 1;
        layers_[i].gather(strip - strips_[i], sums_.from_column(starts_[i]), parts_);
      }
    });
  }

 private:
  Call& call_;
  std::vector<LayerSums<T>> layers_;
  Offsets starts_{0}, strips_{0};  // each layer's first
  int64_t parts_ = 0;
  Matrix<A> sums_;
};

}  // namespace groupdis
