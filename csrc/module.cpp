// groupdis._C: the ops' schemas and facts about the build. The kernels are in libraries beside it.
#include <pybind11/pybind11.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

STABLE_TORCH_LIBRARY(groupdis, library) {
  library.def(
      "group_mean(Tensor z, Tensor groups, SymInt num_groups, bool leave_out) -> (Tensor, Tensor)");
  library.def("group_mean_backward(Tensor grad, Tensor index, bool leave_out) -> Tensor");
  library.def(
      "pool_gaussians(Tensor mu, Tensor logvar, Tensor groups, SymInt num_groups, bool product)"
      " -> (Tensor, Tensor, Tensor)");
  library.def(
      "pool_gaussians_backward(Tensor grad_pooled_mu, Tensor grad_pooled_logvar, Tensor mu,"
      " Tensor logvar, Tensor groups, Tensor index, Tensor pooled_mu, Tensor pooled_logvar,"
      " bool product) -> (Tensor, Tensor)");
  library.def(
      "sample(Tensor mu, Tensor logvar, Tensor source, Tensor? prior_mu, Tensor? prior_logvar,"
      " Tensor? groups, SymInt group_dims, SymInt num_groups, bool leave_out) -> Tensor[]");
  library.def(
      "sample_backward(Tensor? grad_z, Tensor? grad_kl, Tensor? grad_first_kl,"
      " Tensor? grad_second_kl, Tensor mu, Tensor logvar, Tensor noise, Tensor? prior_mu,"
      " Tensor? prior_logvar, Tensor? index, SymInt group_dims, bool leave_out, bool for_noise,"
      " bool for_prior) -> Tensor[]");
  library.def(
      "reconstruction_loss(Tensor logits, Tensor target, bool gaussian, Tensor? upstream,"
      " bool with_grad) -> Tensor[]");
  library.def(
      "adversarial_loss(Tensor real, Tensor? fake, Tensor? upstream, bool with_grad) -> Tensor[]");
  library.def(
      "bias_activation_(Tensor(a!) out, Tensor? x, Tensor bias, float slope, float dropout,"
      " Tensor? key) -> ()");
  library.def(
      "bias_activation_backward(Tensor grad, Tensor saved, Tensor bias, float slope,"
      " float dropout, Tensor? key, bool for_bias) -> (Tensor, Tensor)");
  library.def(
      "dense_layers(Tensor x, Tensor[] parameters, float[] settings, Tensor[] keys, bool wide)"
      " -> (Tensor, Tensor)");
  library.def(
      "dense_layers_backward(Tensor grad, Tensor x, Tensor tape, Tensor[] parameters,"
      " float[] settings, Tensor[] keys, bool for_x, bool for_parameters) -> Tensor[]");
  library.def(
      "conv_layers(Tensor x, Tensor[] parameters, float[] slopes, SymInt[] sizes, bool rows,"
      " bool planar, bool taped) -> (Tensor, Tensor)");
  library.def(
      "conv_layers_backward(Tensor grad, Tensor x, Tensor tape, Tensor[] parameters,"
      " float[] slopes, SymInt[] sizes, bool for_x, bool for_parameters) -> Tensor[]");
  library.def(
      "adversarial_game(Tensor[] logits, Tensor? of_judges, Tensor? of_generator) -> Tensor[]");
  library.def("scale_(Tensor(a!) values, Tensor factor) -> ()");
  library.def(
      "pair_loss(Tensor queries, Tensor keys, Tensor groups, int similarity, float scale,"
      " bool uniform, bool balanced, Tensor? upstream, bool for_queries, bool for_keys)"
      " -> Tensor[]");
  library.def(
      "compare_fellows(Tensor x, Tensor groups, float near, SymInt num_groups) -> Tensor[]");
  library.def(
      "compare_fellows_backward(Tensor? grad_mean, Tensor? grad_product, Tensor? grad_spread,"
      " Tensor x, Tensor index, float near) -> Tensor");
  library.def("standardize(Tensor x, float epsilon) -> Tensor");
  library.def("standardize_backward(Tensor grad, Tensor x, float epsilon) -> Tensor");
  library.def(
      "track_signal_(Tensor(a!) signal, Tensor(b!) noise, Tensor(c!) mask, Tensor mu,"
      " Tensor logvar, int[] sizes, float rate, float share, float enough) -> ()");
  library.def(
      "adam_(Tensor(a!)[] weights, Tensor[] grads, Tensor(b!)[] masters, Tensor(c!)[] means,"
      " Tensor(d!)[] squares, Tensor rate, Tensor step, float beta1, float beta2, float epsilon,"
      " float weight_decay) -> ()");
  library.def(
      "gather_images_(Tensor(a!) out, Tensor images, Tensor index, Tensor? maps, Tensor? colors)"
      " -> ()");
}

PYBIND11_MODULE(_C, module) {
  module.attr("source_hash") = GD_SOURCE_HASH;
  module.attr("cuda_architectures") = GD_CUDA_ARCHITECTURES;
#ifdef __x86_64__
  module.attr("bfloat16_instructions") = bool(__builtin_cpu_supports("avx512bf16"));
#else
  module.attr("bfloat16_instructions") = false;
#endif
}
