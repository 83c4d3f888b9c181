// A stack of 4 x 4 convolutions of stride 2 in one call. The back end's convolutions.h must be
// included first.
//
// `parameters` holds a weight and a bias for each layer. `sizes` holds the height and width of the
// input and of each layer's output, which also tell whether the layers halve or double. Images come
// as (N, C, H, W), or as rows (N, H * W * C).
#pragma once

#include "math/convolutions.h"
#include "ops/tensors.h"

namespace groupdis {

inline bool has_channels_last(const Tensor& x) {
  const Sizes sizes = x.sizes(), strides = x.strides();
  int64_t expected = 1;
  for (int axis : {1, 3, 2, 0}) {
    if (sizes[axis] > 1 && strides[axis] != expected) return false;
    expected *= sizes[axis];
  }
  return true;
}

template <class T>
Tensor new_images(const Call& call, int64_t count, Level level, bool rows, bool planar) {
  if (rows) return call.empty<T>({count, level.values()});
  const std::array<int64_t, 4> sizes{count, level.channels, level.height, level.width};
  if (planar) return call.empty<T>(sizes);
  return call.empty<T>(sizes, {level.values(), 1, level.line(), level.channels});
}

template <class T>
Images<const T> read_images(Call& call, const Tensor& x, int64_t count, Level level) {
  const bool rows = x.sizes().equals({count, level.values()});
  STD_TORCH_CHECK(rows || x.sizes().equals({count, level.channels, level.height, level.width}),
                  "groupdis: wrong shape");
  if (!rows && has_channels_last(x)) return {call.dense<const T>(x, x.numel()), level, false};
  return {call.flat<T>(x, x.numel()), level, !rows};
}

template <class T>
struct Convolutions {
  std::vector<ConvolutionLayer<T>> layers;
  int64_t tape_width = 0;

  Convolutions(Call& call, const std::vector<Tensor>& parameters, const std::vector<double>& slopes,
               const std::vector<int64_t>& sizes)
      : layers(slopes.size()) {
    const bool doubling = sizes.at(2) > sizes.at(0);
    STD_TORCH_CHECK(parameters.size() == 2 * layers.size() && sizes.size() == 2 * layers.size() + 2,
                    "groupdis: lists of unequal length");
    for (size_t i = 0; i < layers.size(); ++i) {
      Tensor weight = parameters[2 * i];
      STD_TORCH_CHECK(weight.dim() == 4, "groupdis: wrong shape");
      const Level taps{weight.size(1), 4, 4};
      const Level in{weight.size(!doubling), sizes[2 * i], sizes[2 * i + 1]};
      const Level out{weight.size(doubling), sizes[2 * i + 2], sizes[2 * i + 3]};
      const Level big = doubling ? out : in, small = doubling ? in : out;
      STD_TORCH_CHECK(big.height / 2 == small.height && big.width / 2 == small.width &&
                          std::min({small.height, small.width, in.channels, out.channels}) > 0 &&
                          (i == 0 || in.channels == layers[i - 1].out.channels),
                      "groupdis: wrong shape");
      layers[i] = {in,
                   out,
                   read_images<T>(call, weight, small.channels, taps),
                   call.flat<T>(parameters[2 * i + 1], out.channels),
                   {Acc<T>(slopes[i])}};
      if (is_saved(i)) tape_width += out.values();
    }
  }

  bool is_saved(size_t i) const { return i + 1 < layers.size() || layers[i].activation.slope != 1; }

  void lay_out(T* tape, int64_t count) {
    for (size_t i = 0; i < layers.size() && is_saved(i); ++i) {
      layers[i].saved = std::exchange(tape, tape + count * layers[i].out.values());
    }
  }
};

// Returns the result and the tape, which is empty unless `taped`. The result comes as rows, or else
// in planes, or else with its channels last.
inline std::tuple<Tensor, Tensor> conv_layers(const Tensor& x,
                                              const std::vector<Tensor>& parameters,
                                              const std::vector<double>& slopes,
                                              const std::vector<int64_t>& sizes, bool rows,
                                              bool planar, bool taped) {
  Call call(x);
  return with_product_type(x, [&](auto type) {
    using T = decltype(type);
    Convolutions<T> stack(call, parameters, slopes, sizes);
    const int64_t count = x.size(0);
    const Level level = stack.layers.back().out;
    const Images<const T> in = read_images<T>(call, x, count, stack.layers[0].in);
    const Tensor out = new_images<T>(call, count, level, rows, planar);
    const Tensor tape = call.empty<T>({taped ? count * stack.tape_width : 0}, {1});
    if (taped) stack.lay_out(static_cast<T*>(tape.data_ptr()), count);
    if (count > 0) {
      const bool planes = planar && !rows && level.channels > 1;
      const Images<T> result{static_cast<T*>(out.data_ptr()), level, planes};
      convolutions_forward(call, x, stack.layers, in, result);
    }
    return std::tuple{out, tape};
  });
}
GD_OP(conv_layers,
      "(Tensor x, Tensor[] parameters, float[] slopes, SymInt[] sizes, bool rows, bool planar,"
      " bool taped) -> (Tensor, Tensor)");

// Returns the gradient of x if wanted, and then those of the parameters if wanted. Those of images
// and weights have their channels last.
inline std::vector<Tensor> conv_layers_backward(const Tensor& grad, const Tensor& x,
                                                const Tensor& tape,
                                                const std::vector<Tensor>& parameters,
                                                const std::vector<double>& slopes,
                                                const std::vector<int64_t>& sizes, bool for_x,
                                                bool for_parameters) {
  Call call(x);
  return with_product_type(x, [&](auto type) {
    using T = decltype(type);
    Convolutions<T> stack(call, parameters, slopes, sizes);
    const int64_t count = x.size(0);
    const Images<const T> in = read_images<T>(call, x, count, stack.layers[0].in);
    const Images<const T> above = read_images<T>(call, grad, count, stack.layers.back().out);
    stack.lay_out(const_cast<T*>(call.dense<const T>(tape, count * stack.tape_width)), count);
    std::vector<Tensor> results;
    const auto add = [&](Tensor tensor) {
      results.push_back(count ? tensor : torch::stable::zero_(tensor));
      return static_cast<T*>(tensor.data_ptr());
    };
    Images<T> grad_x;
    if (for_x) grad_x = {add(new_images<T>(call, count, in.level, x.dim() == 2, false)), in.level};
    const auto make_room = [&] {
      for (ConvolutionLayer<T>& layer : stack.layers) {
        const int64_t small = layer.small().channels;
        layer.grad_weight = add(new_images<T>(call, small, layer.weight.level, false, false));
        layer.grad_bias = add(call.empty<T>({layer.out.channels}, {1}));
      }
    };
    if (count > 0) {
      convolutions_backward(call, x, stack.layers, above, in, grad_x, for_parameters, make_room);
    } else if (for_parameters) {
      make_room();
    }
    return results;
  });
}
GD_OP(conv_layers_backward,
      "(Tensor grad, Tensor x, Tensor tape, Tensor[] parameters, float[] slopes, SymInt[] sizes,"
      " bool for_x, bool for_parameters) -> Tensor[]");

}  // namespace groupdis
