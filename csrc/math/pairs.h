// Losses over all pairs of a batch. Query i must pick key i. The other keys of its own group do not
// take part, and each remaining key has a vote: 1, or with `balanced` 1 over its group's size.
#pragma once

#include <cmath>

#include "math/functions.h"

namespace groupdis {

enum class Similarity { kDot, kDistance, kCosine };

// Turns codes into operands whose dot product is the score. Minus the squared distance is
// [2 q, 1] . [k, -|k|^2] up to a constant for each query, which no loss here depends on.
template <class A>
struct PairOperands {
  static constexpr A kShortest = 1e-12;  // length by which a cosine divides
  Matrix<const A> queries, keys;
  Matrix<A> operands;  // the queries' rows and then the keys', each with room for one more column
  int64_t rows, width;
  Similarity similarity;
  A scale;

  struct Code {
    const A* values;
    bool is_key;
    A square, factor;
  };

  template <class Row>
  GD_FN Code read(const Row& row, int64_t i) const {
    const bool is_key = i >= rows;
    const A* x = is_key ? keys[i - rows] : queries[i];
    A square = 0, factor = is_key ? 1 : similarity == Similarity::kDistance ? 2 * scale : scale;
    if (similarity != Similarity::kDot) {
      square = row.sum(width, [&](auto at) GD_LAMBDA { return at.load(x) * at.load(x); });
    }
    if (similarity == Similarity::kCosine) factor /= at_least(A(sqrt(square)), A(kShortest));
    return {x, is_key, square, factor};
  }

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const Code code = read(row, row.index);
    A* out = operands[row.index];
    row.each(width, [&](auto at) GD_LAMBDA { at.store(out, at.load(code.values) * code.factor); });
    if (row.leads()) out[width] = code.is_key ? -code.square : scale;
  }
};

// From the gradient of the operands of one side to that of its codes.
template <class A>
struct PairOperandsBackward {
  PairOperands<A> forward;
  int64_t first;  // row of the operands
  Matrix<const A> grad;
  Matrix<A> out;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const auto code = forward.read(row, first + row.index);
    const A* g = grad[row.index];
    A along = 0;  // how much of the code itself its gradient loses
    if (forward.similarity == Similarity::kDistance && code.is_key) along = 2 * g[forward.width];
    if (forward.similarity == Similarity::kCosine) {
      const A dot = row.sum(forward.width,
                            [&](auto at) GD_LAMBDA { return at.load(g) * at.load(code.values); });
      const A shortest = PairOperands<A>::kShortest;
      along = code.square > shortest * shortest ? code.factor * dot / code.square : 0;
    }
    row.each(forward.width, [&](auto at) GD_LAMBDA {
      at.store(out[row.index], at.load(g) * code.factor - at.load(code.values) * along);
    });
  }
};

// With p the softmax of a query's scores, weighted by the votes, its loss is -log p(own key), or
// with `uniform` KL(the votes' shares || p). Its information is log(votes) + log p(own key).
template <class A>
struct PairSoftmax {
  Matrix<A> scores;  // replaced by their gradient, if there is an upstream factor
  const A *sizes, *numbers;
  int64_t rows;
  bool uniform, balanced;
  const A* upstream;
  Matrix<A> terms;  // (2, rows): the loss and the information

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    A* own = scores[i];
    const A number = numbers[i];
    const auto vote = [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      const V share = balanced ? 1 / at.load(sizes) : splat<V>(1);
      return choose(at.columns() == A(i), splat<V>(1),
                    choose(at.load(numbers) == number, V{}, share));
    };
    const auto voted = [&](auto at, auto value, A otherwise) GD_LAMBDA {
      return choose(vote(at) > 0, value, splat<decltype(value)>(otherwise));
    };
    const A top =
        row.largest(rows, [&](auto at) GD_LAMBDA { return voted(at, at.load(own), -INFINITY); });
    const auto below = [&](auto at) GD_LAMBDA { return voted(at, at.load(own) - top, 0); };
    // The cap keeps subnormal numbers, which are slow, out of the sums and the products.
    const auto weight = [&](auto at) GD_LAMBDA {
      auto gap = below(at);
      return vote(at) * decay(at_least(gap, splat<decltype(gap)>(-Format<A>::kExpMax / 2)));
    };
    const A votes = row.sum(rows, vote), total = row.sum(rows, weight);
    if (!upstream) {
      const A error = log(total) - (own[i] - top), log_votes = log(votes);
      const A mean =
          uniform ? row.sum(rows, [&](auto at) GD_LAMBDA { return vote(at) * below(at); }) : 0;
      if (!row.leads()) return;
      terms[0][i] = uniform ? log(total) - mean / votes - log_votes : error;
      terms[1][i] = log_votes - error;
      return;
    }
    const A factor = *upstream / rows, per_total = 1 / total, per_vote = 1 / votes;
    row.each(rows, [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      const V wanted =
          uniform ? vote(at) * per_vote : choose(at.columns() == A(i), splat<V>(1), V{});
      at.store(own, (weight(at) * per_total - wanted) * factor);
    });
  }
};

}  // namespace groupdis
