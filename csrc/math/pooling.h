// Pooling over groups: the mean with its broadcast, and the two rules for Gaussians.
#pragma once

#include "math/segments.h"

namespace groupdis {

// Gives each row its group's mean or, with `leave_out`, that of the group's other rows if there are
// any. Rows in whole tiles are left to BroadcastTiles, which finds the mean where the tile's sum
// was. `in` and `out` may be the same.
template <class T>
struct MeanRule {
  static constexpr int kSize = 1;
  Matrix<const T> in;
  Matrix<T> out;
  Segments segments;
  Matrix<Acc<T>> partial;
  bool leave_out;

  auto packing() const { return packs_of<T>(in, out, partial); }

  // Writes the rows at positions [begin, end) of the group `span`.
  template <class At, class V>
  GD_FN void give(At at, V mean, Span span, int64_t begin, int64_t end) const {
    const Acc<T> share = 1 / Acc<T>(greater(span.end - span.begin - 1, 1));
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = segments.order[i];
      at.store(out[row], leave_out ? mean + (mean - at.load(in[row])) * share : mean);
    }
  }

  template <class V>
  static GD_FN State<V, 1> empty() {
    return {};
  }

  template <class At>
  GD_FN auto member(At at, int64_t row) const {
    return State<typename At::Value, 1>{{at.load(in[row])}};
  }

  template <class Row>
  GD_FN void expect(const Row& row, int64_t member, int64_t width) const {
    row.expect(in[member], width);
    row.expect(out[member], width);
  }

  template <class S>
  static GD_FN S merge(S a, S b) {
    return {{a.part[0] + b.part[0]}};
  }

  template <class At, class S>
  GD_FN void finish(At at, int64_t, Span span, S sum) const {
    const auto mean = sum.part[0] / Acc<T>(span.end - span.begin);
    give(at, mean, span, span.begin, span.tiled_begin);
    give(at, mean, span, span.tiled_end, span.end);
    const int bits = segments.tile_bits;
    for (int64_t tile = span.tiled_begin >> bits; tile < span.tiled_end >> bits; ++tile) {
      at.store(partial[tile], mean);
    }
  }
};

template <class T>
struct BroadcastTiles {
  MeanRule<T> mean;
  int64_t width;

  auto packing() const { return mean.packing(); }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t tile = row.index;
    const int bits = mean.segments.tile_bits;
    if (!mean.segments.inside_one_group(tile)) return;
    const Span span = mean.segments.span(mean.segments.group_at(tile << bits));
    row.each(width, [&](auto at) GD_LAMBDA {
      mean.give(at, at.load(mean.partial[tile]), span, tile << bits, (tile + 1) << bits);
    });
  }
};

// Both rules sum exponentials: precisions for the product, variances for the average. The state is
// {largest exponent, sum of exponentials relative to it, weighted sum of means}, so nothing
// overflows whatever the log-variances are.
template <class T, bool kProduct>
struct GaussianRule {
  static constexpr int kSize = 3;
  Matrix<const T> mu, logvar;
  Matrix<Acc<T>> pooled_mu, pooled_logvar;

  static Packing<1> packing() { return {}; }  // its exponentials take longer than its loads

  template <class V>
  static GD_FN State<V, 3> empty() {
    return {{splat<V>(Format<Acc<T>>::kLowest), V{}, V{}}};
  }

  template <class At>
  GD_FN auto member(At at, int64_t row) const {
    using V = typename At::Value;
    const V value = at.load(logvar[row]);
    return State<V, 3>{{kProduct ? -value : value, splat<V>(1), at.load(mu[row])}};
  }

  template <class Row>
  GD_FN void expect(const Row& row, int64_t member, int64_t width) const {
    row.expect(mu[member], width);
    row.expect(logvar[member], width);
  }

  template <class V>
  static GD_FN State<V, 3> merge(State<V, 3> a, State<V, 3> b) {
    const auto b_leads = b.part[0] > a.part[0];
    // The cap keeps subnormal numbers, which are slow, out of the merge with an empty state.
    const V ratio = decay(at_most(magnitude(a.part[0] - b.part[0]), splat<V>(kNegligible)));
    const V one = splat<V>(1);
    const V scale_a = choose(b_leads, ratio, one), scale_b = choose(b_leads, one, ratio);
    return {{at_least(a.part[0], b.part[0]), scale_a * a.part[1] + scale_b * b.part[1],
             kProduct ? scale_a * a.part[2] + scale_b * b.part[2] : a.part[2] + b.part[2]}};
  }

  template <class At, class V>
  GD_FN void finish(At at, int64_t group, Span span, State<V, 3> state) const {
    V mean{}, log_variance{};
    if (span.end > span.begin) {
      const Acc<T> count = span.end - span.begin;
      mean = state.part[2] / (kProduct ? state.part[1] : splat<V>(count));
      log_variance = kProduct ? -(state.part[0] + logarithm(state.part[1]))
                              : state.part[0] + logarithm(state.part[1] / count);
    }
    at.store(pooled_mu[group], mean);
    at.store(pooled_logvar[group], log_variance);
  }

  static constexpr int kNegligible = std::is_same_v<T, double> ? 700 : 80;
};

template <class T, bool kProduct>
struct GaussianPoolBackward {
  Matrix<const T> mu, logvar;
  const int64_t *groups, *offsets;
  Matrix<const Acc<T>> pooled_mu, pooled_logvar, grad_pooled_mu, grad_pooled_logvar;
  Matrix<T> grad_mu, grad_logvar;
  int64_t width;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index, group = groups[i];
    const Acc<T> share = kProduct ? 1 : 1 / Acc<T>(offsets[group + 1] - offsets[group]);
    row.each(width, [&](auto at) GD_LAMBDA {
      const auto from_mu = at.load(grad_pooled_mu[group]);
      const auto from_logvar = at.load(grad_pooled_logvar[group]);
      const auto gap = at.load(logvar[i]) - at.load(pooled_logvar[group]);
      if constexpr (kProduct) {
        const auto weight = exponential(-gap);
        const auto offset = at.load(mu[i]) - at.load(pooled_mu[group]);
        at.store(grad_mu[i], weight * from_mu);
        at.store(grad_logvar[i], weight * (from_logvar - from_mu * offset));
      } else {
        at.store(grad_mu[i], share * from_mu);
        at.store(grad_logvar[i], share * exponential(gap) * from_logvar);
      }
    });
  }
};

}  // namespace groupdis
