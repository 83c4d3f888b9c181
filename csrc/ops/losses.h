// Each op returns the loss and then, if `with_grad`, its gradients times `upstream`.
#pragma once

#include "math/losses.h"
#include "ops/tensors.h"

namespace groupdis {

// Reads logits in the order they lie in memory, and gives their gradient the same layout.
template <class T>
Logits<T> read_logits(Call& call, const Tensor& dense, int64_t mean_over,
                      const MaybeTensor& upstream, bool with_grad, std::vector<Tensor>& results) {
  const int64_t count = dense.numel();
  T* grad = nullptr;
  if (with_grad) {
    results.push_back(call.empty<T>(dense.sizes(), dense.strides()));
    grad = static_cast<T*>(results.back().data_ptr());
  }
  return {call.dense<const T>(dense, count), grad, count, Acc<T>(1) / greater(mean_over, 1),
          call.flat<Acc<T>>(upstream, 1)};
}

inline Tensor densified(const Tensor& tensor) {
  return Call::is_dense(tensor) ? tensor : torch::stable::clone(tensor);
}

// Launches make(where to put each row's sum), then adds those up until one number is left.
template <class A, class Make>
void sum_into(Call& call, const Tensor& total, int64_t count, int64_t cost, const Make& make) {
  const int64_t rows = greater(ceil_div(count, kFlatRow), 1);
  A* partial = rows == 1 ? static_cast<A*>(total.data_ptr()) : call.scratch<A>(1, rows).data;
  call.reduce<A>(rows, lesser(count, kFlatRow), cost, make(partial));
  for (int64_t left = rows; left > 1; left = ceil_div(left, kFlatRow)) {
    const int64_t fewer = ceil_div(left, kFlatRow);
    A* next = fewer == 1 ? static_cast<A*>(total.data_ptr()) : call.scratch<A>(1, fewer).data;
    call.reduce<A>(fewer, lesser(left, kFlatRow), 1, SumFlatRows<A>{partial, left, next});
    partial = next;
  }
}

inline bool same_layout(const Tensor& a, const Tensor& b) {
  const Sizes sizes = a.sizes(), first = a.strides(), second = b.strides();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && first[i] != second[i]) return false;
  }
  return true;
}

inline std::vector<Tensor> reconstruction_loss(const Tensor& any_logits, const Tensor& any_target,
                                               bool gaussian, const MaybeTensor& upstream,
                                               bool with_grad) {
  STD_TORCH_CHECK(any_logits.dim() > 0 && any_logits.sizes().equals(any_target.sizes()),
                  "groupdis: wrong shape");
  Call call(any_logits);
  const Tensor dense = densified(any_logits);
  Tensor target = any_target;
  if (!same_layout(dense, target)) {
    target = with_float_type(any_target, [&](auto type) {
      return call.empty<decltype(type)>(dense.sizes(), dense.strides());
    });
    torch::stable::copy_(target, any_target);
  }
  return with_float_type(dense, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    std::vector<Tensor> results{call.empty<A>({})};
    const Logits<T> logits =
        read_logits<T>(call, dense, dense.size(0), upstream, with_grad, results);
    with_flag(holds<T>(target), [&](auto alike) {
      using Target = std::conditional_t<decltype(alike)::value, T, A>;
      with_flag(gaussian, [&](auto flag) {
        using Kernel = ReconstructionLoss<T, Target, decltype(flag)::value>;
        sum_into<A>(call, results[0], logits.count, gaussian ? 3 : 12, [&](A* partial) {
          return Kernel{logits, call.dense<const Target>(target, logits.count), partial};
        });
      });
    });
    return results;
  });
}
GD_OP(reconstruction_loss,
      "(Tensor logits, Tensor target, bool gaussian, Tensor? upstream, bool with_grad)"
      " -> Tensor[]");

// The generator's loss is this with its fakes passed as `real` and nothing as `fake`.
inline std::vector<Tensor> adversarial_loss(const Tensor& real, const MaybeTensor& fake,
                                            const MaybeTensor& upstream, bool with_grad) {
  Call call(real);
  return with_float_type(real, [&](auto type) {
    using T = decltype(type);
    using A = Acc<T>;
    std::vector<Tensor> results{call.empty<A>({})};
    const auto read = [&](const Tensor& logits) {
      const Tensor dense = call.keep(densified(logits));
      return read_logits<T>(call, dense, dense.numel(), upstream, with_grad, results);
    };
    const Logits<T> reals = read(real), fakes = fake ? read(*fake) : Logits<T>{};
    sum_into<A>(call, results[0], greater(reals.count, fakes.count), fake ? 24 : 12,
                [&](A* partial) { return AdversarialLoss<T>{reals, fakes, partial}; });
    return results;
  });
}
GD_OP(adversarial_loss,
      "(Tensor real, Tensor? fake, Tensor? upstream, bool with_grad) -> Tensor[]");

// Both losses of an adversarial game. `logits` holds each judge's for its own loss, and then each
// judge's for the generator's: on real samples in the first half, and on as many fakes after them.
// Returns the judges' loss and the generator's. Then come
// the gradients of the first for each judge, if it has an upstream factor, and those of the second.
inline std::vector<Tensor> adversarial_game(const std::vector<Tensor>& logits,
                                            const MaybeTensor& of_judges,
                                            const MaybeTensor& of_generator) {
  Call call(logits.at(0));
  return with_wide_type(logits[0], [&](auto type) {
    using A = decltype(type);
    call.join<A, AdversarialLoss<A>, Means<A>>();
    const int64_t count = logits[0].numel() / 2, judges = logits.size() / 2;
    const int64_t rows = greater(ceil_div(count, kFlatRow), 1);
    std::vector<Tensor> results;
    const Means<A> means{call.scratch<A>(2, judges * rows),
                         judges * rows,
                         1,
                         {new_scalar<A>(call, results), new_scalar<A>(call, results)}};
    for (const bool generator : {false, true}) {
      const A* upstream = call.flat<A>(generator ? of_generator : of_judges, 1);
      for (int64_t judge = 0; judge < judges; ++judge) {
        const A* values = call.flat<A>(logits[generator * judges + judge], 2 * count);
        A* grad = new_matrix<A>(call, results, 2 * count, 1, upstream).data;
        const A weight = 1 / A(greater(judges * count, 1));
        // The generator's loss has no part in the real half, whose gradient this sets to zero.
        const Logits<A> real{values, grad, count, generator ? 0 : weight, upstream};
        const Logits<A> fake{values + count, grad ? grad + count : grad, count, weight, upstream};
        A* partial = means.terms[generator] + judge * rows;
        call.reduce<A>(rows, lesser(count, kFlatRow), 24,
                       generator ? AdversarialLoss<A>{fake, real, partial}
                                 : AdversarialLoss<A>{real, fake, partial});
      }
    }
    call.reduce<A>(2, means.count, 1, means);
    return results;
  });
}
GD_OP(adversarial_game, "(Tensor[] logits, Tensor? of_judges, Tensor? of_generator) -> Tensor[]");

inline void scale_(const Tensor& values, const Tensor& factor) {
  Call call(values);
  with_float_type(values, [&](auto type) {
    using T = decltype(type);
    const int64_t count = values.numel();
    call.map<Acc<T>>(ceil_div(count, kFlatRow), kFlatRow, 1,
                     Scale<T>{call.dense<T>(values, count), count, call.flat<Acc<T>>(factor, 1)});
  });
}
GD_OP(scale_, "(Tensor(a!) values, Tensor factor) -> ()");

}  // namespace groupdis
