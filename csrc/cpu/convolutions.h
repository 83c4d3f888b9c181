// A stack of halving or of doubling convolutions on the CPU.
//
// A thread takes a few images through all layers, in buffers that stay in its cache. The tape
// keeps only each activation's input, from which the backward pass makes its output again.
#pragma once

#include "cpu/gradients.h"

namespace groupdis {

template <class T>
class ConvolutionStack {
 public:
  using A = Acc<T>;
  using Layer = ConvolutionLayer<T>;

  // Its buffers are freed with it.
  ConvolutionStack(const Tensor& x, const std::vector<Layer>& layers)
      : call_(x), layers_(layers), images_(x.size(0)) {
    for (const Layer& layer : layers) {
      weights_ += 16 * layer.in.channels * layer.out.channels;
      multiply_adds_ += 16 * layer.in.channels * layer.out.channels * layer.small().pixels();
      outputs_ += layer.out.values();
      largest_ = greater(largest_, greater(layer.in.bordered_size(1), layer.out.bordered_size(1)));
    }
  }

  void forward(Images<const T> x, Images<T> out) {
    const int64_t threads = threads_for(images_, work());
    prepare(ceil_div(images_, threads == 1 ? 1 : 2 * threads), layers_[0].doubles(), 0, threads, 2);
    std::vector<std::vector<A>> biases;  // repeated along a line
    for (const Layer& layer : layers_) {
      std::vector<A>& line = biases.emplace_back(layer.out.line());
      const int64_t channels = layer.out.channels;
      std::copy_n(layer.bias, channels, line.begin());
      for (size_t i = channels; i < line.size(); ++i) line[i] = line[i - channels];
    }
    share(ceil_div(images_, chunk_), threads, [&](int64_t chunk, int64_t thread) {
      const int64_t first = chunk * chunk_, count = lesser(chunk_, images_ - first);
      A* sums = sums_[thread];
      T *values = buffer(thread, 0), *spare = buffer(thread, 1);
      surround(x.level, count, read_run(x, first, count, spare), nullptr, {}, values);
      for (size_t i = 0; i < layers_.size(); ++i) {
        windows_[i].run(values, count, sums);
        const auto into = [&](T* target, bool bordered) {
          activate(i, first, count, sums, biases[i].data(), target, bordered);
        };
        if (i + 1 < layers_.size()) {
          into(values, true);
        } else {
          write_run(out, first, count, spare, [&](T* target) { into(target, false); });
        }
      }
    });
  }

  // `grad_x` and `parameters` are null unless wanted.
  void backward(Images<const T> grad, Images<const T> x, Images<T> grad_x,
                StackSums<T>* parameters) {
    const int64_t part_size = round_up(ceil_div(images_, count_parts()), kPerWord<T>);
    const int64_t parts = ceil_div(images_, part_size), threads = threads_for(parts, 2 * work());
    prepare(part_size, !layers_[0].doubles(), grad_x ? 0 : 1, threads, 3);
    if (parameters) parameters->prepare(layers_, parts, chunk_);
    share(parts, threads, [&](int64_t part, int64_t thread) {
      const int64_t begin = part * part_size, end = lesser(images_, begin + part_size);
      A* sums = sums_[thread];
      T *above = buffer(thread, 0), *values = buffer(thread, 1), *below = buffer(thread, 2);
      for (int64_t first = begin; first < end; first += chunk_) {
        const int64_t count = lesser(chunk_, end - first);
        const Layer& last = layers_.back();
        surround(last.out, count, read_run(grad, first, count, below), saved(last, first),
                 last.activation, above);
        for (size_t i = layers_.size(); i-- > 0; std::swap(above, below)) {
          if (i > 0 || grad_x) windows_[i].run(above, count, sums);
          if (i > 0) {
            step_back(i, first, count, sums, values, below);
          } else {
            if (grad_x)
              write_run(grad_x, first, count, below, [&](T* to) { store(count, sums, to); });
            if (!parameters) break;
            surround(x.level, count, read_run(x, first, count, below), nullptr, {}, values);
          }
          T* spare = reinterpret_cast<T*>(sums);
          if (parameters) parameters->take(part, i, values, above, count, spare, first > begin);
        }
      }
    });
  }

 private:
  // A thread's buffers should fit in its core's cache, unless the weights do not either.
  static constexpr int64_t kBufferBytes = 1 << 18;

  int64_t work() const { return product_work(images_ * multiply_adds_); }
  T* buffer(int64_t thread, int number) const { return buffers_[thread * per_thread_ + number]; }

  static T* saved(const Layer& layer, int64_t first) {
    return layer.saved ? layer.saved + first * layer.out.values() : nullptr;
  }

  // The order of the sum over images follows from the job alone, never from the number of threads.
  // Each part costs a pass over the weights and memory of their size, so there are up to 8 if each
  // does far more work than that, and more while they take little memory beside the tape. Weights
  // that outweigh the tape get one part, whose products are large enough to share.
  int64_t count_parts() const {
    const int64_t by_work = lesser(8, images_ * multiply_adds_ / (256 * weights_));
    const int64_t in_tape = images_ * outputs_ / (kPerWord<T> * weights_);
    if (in_tape < 2 && weights_ * int64_t{sizeof(A)} > 4 * kBufferBytes) return 1;
    int64_t parts = 2;
    while (2 * parts <= lesser(greater(by_work, in_tape / 4), 256)) parts *= 2;
    return parts;
  }

  // Chooses equal chunks for runs of `run` images, makes the threads' buffers, and packs the
  // weights from layer `from` on.
  void prepare(int64_t run, bool up, size_t from, int64_t threads, int buffers) {
    const int64_t fitting = greater(kBufferBytes / sizeof(A), weights_ / 4) / largest_;
    chunk_ = ceil_div(run, ceil_div(run, greater(fitting, 1)));
    if (run > 1) chunk_ = round_up(chunk_, kPerWord<T>);
    const int64_t room = round_up(chunk_, kPerWord<T>);
    int64_t sums = kPerWord<T> == 2 ? room / 2 * largest_ : 0;  // they also hold paired images
    Offsets starts{0};
    for (const Layer& layer : layers_) {
      const Windows<T>& windows = windows_.emplace_back(layer.big(), layer.small(), up, chunk_);
      sums = greater(sums, chunk_ * windows.sums.image);
      starts.push_back(starts.back() + windows.packed_vectors());
    }
    per_thread_ = buffers;
    sums_ = call_.scratch<A>(threads, round_up(sums, kLanes<T>));
    buffers_ = call_.scratch<T>(threads * buffers, round_up(room * largest_, 64));
    auto* panels = reinterpret_cast<Sums<T>*>(call_.scratch<A>(starts.back(), kLanes<T>).data);
    share_range(layers_.size() - from, weights_, [&](int64_t begin, int64_t end) {
      for (size_t i = from + begin; i < from + end; ++i) {
        windows_[i].pack(layers_[i].weight.data, panels + starts[i]);
      }
    });
  }

  // Gives compact images a border. With `before`, they are a gradient that passes an activation.
  static void surround(Level level, int64_t count, const T* compact, const T* before,
                       Activation<A> activation, T* bordered) {
    each_line(level, count, 1, [=](int64_t n, int64_t y) GD_LAMBDA {
      const int64_t from = level.compact().at(n, y);
      T* to = bordered + level.bordered().at(n, y);
      CpuRow<A>{}.each(level.line(), [&](auto at) GD_LAMBDA {
        const auto x = at.load(compact + from);
        at.store(to, before ? x * activation(at.load(before + from)).slope : x);
      });
      close_line(level, n, y, bordered);
    });
  }

  void activate(size_t i, int64_t first, int64_t count, const A* sums, const A* bias, T* out,
                bool bordered) const {
    const Level level = layers_[i].out;
    const Activation<A> activation = layers_[i].activation;
    const Layout from = windows_[i].sums, to = bordered ? level.bordered() : level.compact();
    T* before = saved(layers_[i], first);
    each_line(level, count, 4, [=](int64_t n, int64_t y) GD_LAMBDA {
      CpuRow<A>{}.each(level.line(), [&](auto at) GD_LAMBDA {
        const auto x = at.load(sums + from.at(n, y)) + at.load(bias);
        if (before) at.store(before + level.compact().at(n, y), x);
        at.store(out + to.at(n, y), activation(x).value);
      });
      if (bordered) close_line(level, n, y, out);
    });
  }

  // From the gradient of layer i's input, makes that input and the gradient before its activation.
  void step_back(size_t i, int64_t first, int64_t count, const A* sums, T* values, T* grad) const {
    const Level level = layers_[i].in;
    const Activation<A> activation = layers_[i - 1].activation;
    const Layout from = windows_[i].sums;
    const T* before = saved(layers_[i - 1], first);
    each_line(level, count, 4, [=](int64_t n, int64_t y) GD_LAMBDA {
      const int64_t to = level.bordered().at(n, y);
      CpuRow<A>{}.each(level.line(), [&](auto at) GD_LAMBDA {
        const auto [value, slope] = activation(at.load(before + level.compact().at(n, y)));
        at.store(values + to, value);
        at.store(grad + to, at.load(sums + from.at(n, y)) * slope);
      });
      close_line(level, n, y, values);
      close_line(level, n, y, grad);
    });
  }

  void store(int64_t count, const A* sums, T* compact) const {
    const Level level = layers_[0].in;
    const Layout from = windows_[0].sums;
    each_line(level, count, 1, [=](int64_t n, int64_t y) GD_LAMBDA {
      CpuRow<A>{}.each(level.line(), [&](auto at) GD_LAMBDA {
        at.store(compact + level.compact().at(n, y), at.load(sums + from.at(n, y)));
      });
    });
  }

  Call call_;
  const std::vector<Layer>& layers_;
  int64_t images_;
  int64_t weights_ = 0, multiply_adds_ = 0, outputs_ = 0, largest_ = 0;  // the last three by image
  int64_t chunk_ = 0, per_thread_ = 0;
  std::vector<Windows<T>> windows_;
  Matrix<A> sums_;
  Matrix<T> buffers_;
};

template <class T>
void put_channels_last(Call& call, std::vector<ConvolutionLayer<T>>& layers) {
  for (ConvolutionLayer<T>& layer : layers) {
    Images<const T>& weight = layer.weight;
    if (!weight.planar) continue;
    const int64_t count = layer.small().channels;
    T* spare = call.scratch<T>(count, weight.level.values()).data;
    weight = {read_run(weight, 0, count, spare), weight.level};
  }
}

template <class T>
void convolutions_forward(Call& call, const Tensor& x, std::vector<ConvolutionLayer<T>>& layers,
                          Images<const T> in, Images<T> result) {
  put_channels_last(call, layers);
  ConvolutionStack<T>(x, layers).forward(in, result);
}

// The parameters' gradients get their memory last, once the stack's buffers are free.
template <class T, class MakeRoom>
void convolutions_backward(Call& call, const Tensor& x, std::vector<ConvolutionLayer<T>>& layers,
                           Images<const T> grad, Images<const T> in, Images<T> grad_x,
                           bool for_parameters, const MakeRoom& make_room) {
  put_channels_last(call, layers);
  StackSums<T> sums(call);
  ConvolutionStack<T>(x, layers).backward(grad, in, grad_x, for_parameters ? &sums : nullptr);
  if (!for_parameters) return;
  make_room();
  sums.gather();
}

}  // namespace groupdis
