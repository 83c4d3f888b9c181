// z = mu + sigma * noise, with KL(N(mu, sigma^2) || prior) summed over each row.
#pragma once

#include "math/random.h"

namespace groupdis {

template <class T>
struct Gaussians {
  Matrix<const T> mu, logvar, prior_mu, prior_logvar;  // no prior means N(0, I)
  int64_t width;

  // The posterior seen from the prior: KL = (offset^2 * precision + ratio - 1 - log_ratio) / 2.
  template <class V>
  struct Terms {
    V mu, sigma, offset, precision, ratio, log_ratio;

    GD_FN V twice_kl() const { return offset * offset * precision + (ratio - 1 - log_ratio); }
  };

  template <class At>
  GD_FN auto load(At at, int64_t row) const {
    using V = typename At::Value;
    const V mean = at.load(mu[row]), log_variance = at.load(logvar[row]);
    const V sigma = exponential(log_variance * Acc<T>(0.5));
    if (!prior_mu) return Terms<V>{mean, sigma, mean, splat<V>(1), sigma * sigma, log_variance};
    const V prior = at.load(prior_logvar[row]);
    const V inverse_sigma = exponential(prior * Acc<T>(-0.5)), relative = sigma * inverse_sigma;
    return Terms<V>{mean,
                    sigma,
                    mean - at.load(prior_mu[row]),
                    inverse_sigma * inverse_sigma,
                    relative * relative,
                    log_variance - prior};
  }
};

template <class T, bool kDraw>
struct Sample {
  Gaussians<T> gaussians;
  Matrix<const T> noise;  // read unless kDraw
  const int64_t* key;     // read if kDraw
  Matrix<T> drawn;        // written if kDraw, for the backward pass
  Matrix<T> z;
  Acc<T>* kl;

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    const auto sample = [&](auto at, auto epsilon) GD_LAMBDA {
      const auto g = gaussians.load(at, i);
      if constexpr (kDraw) at.store(drawn[i], epsilon);
      at.store(z[i], g.mu + g.sigma * epsilon);
      return g.twice_kl();
    };
    Acc<T> total;
    if constexpr (kDraw) {
      total = sum_with_noise<Normal>(row, gaussians.width, *key, sample);
    } else {
      total = row.sum(gaussians.width,
                      [&](auto at) GD_LAMBDA { return sample(at, at.load(noise[i])); });
    }
    if (row.leads()) kl[i] = total / 2;
  }
};

// Each row's KL in two parts: before the column `split`, and from it on.
template <class T>
struct SplitKl {
  Gaussians<T> gaussians;
  int64_t split;
  Matrix<Acc<T>> parts;  // (2, rows)

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    for (int part = 0; part < 2; ++part) {
      const Acc<T> total = row.sum(gaussians.width, [&](auto at) GD_LAMBDA {
        using V = typename decltype(at)::Value;
        const V terms = gaussians.load(at, row.index).twice_kl();
        return choose(at.before(split), part ? V{} : terms, part ? terms : V{});
      });
      if (row.leads()) parts[part][row.index] = total / 2;
    }
  }
};

template <class T>
struct SampleBackward {
  Gaussians<T> gaussians;
  Matrix<const T> noise;
  Matrix<const T> grad_z;        // null if z went unused
  Matrix<const Acc<T>> grad_kl;  // one column; null if the KL went unused
  // Of the batch's mean KL before the column `split`, and from it on. Null if unused.
  const Acc<T>*grad_first_kl, *grad_second_kl;
  int64_t rows, split;
  int64_t first_pooled;  // from this column on, grad_mu already holds the pooled grad_z
  Matrix<T> grad_mu, grad_logvar;
  Matrix<T> grad_noise, grad_prior_mu, grad_prior_logvar;  // null unless wanted

  template <class Row>
  GD_FN void operator()(const Row& row) const {
    const int64_t i = row.index;
    const Acc<T> half = 0.5, from_row = grad_kl ? *grad_kl[i] : 0;
    const Acc<T> first = from_row + (grad_first_kl ? *grad_first_kl / rows : 0);
    const Acc<T> second = from_row + (grad_second_kl ? *grad_second_kl / rows : 0);
    const bool with_kl = grad_kl || grad_first_kl || grad_second_kl;
    row.each(gaussians.width, [&](auto at) GD_LAMBDA {
      using V = typename decltype(at)::Value;
      const auto g = gaussians.load(at, i);
      V from_z = grad_z ? at.load(grad_z[i]) : V{};
      if (grad_z && at.reaches(first_pooled)) {
        from_z = choose(at.before(first_pooled), from_z, at.load(grad_mu[i]));
      }
      // Not a product with zero: the KL's terms may have overflowed while z is still finite.
      const V from_kl = choose(at.before(split), splat<V>(first), splat<V>(second));
      const V pull = with_kl ? from_kl * g.offset * g.precision : V{};
      const V spread = with_kl ? from_kl * (g.ratio - 1) : V{};
      at.store(grad_mu[i], from_z + pull);
      at.store(grad_logvar[i], half * (from_z * g.sigma * at.load(noise[i]) + spread));
      if (grad_noise) at.store(grad_noise[i], from_z * g.sigma);
      if (grad_prior_mu) {
        at.store(grad_prior_mu[i], -pull);
        at.store(grad_prior_logvar[i], -half * (spread + pull * g.offset));
      }
    });
  }
};

}  // namespace groupdis
