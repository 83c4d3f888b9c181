// groupdis._C: the ops' schemas and facts about the build. The kernels are in libraries beside it.
#include <pybind11/pybind11.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

STABLE_TORCH_LIBRARY(groupdis, library) {
  library.def("group_mean(Tensor z, Tensor groups, SymInt num_groups) -> (Tensor, Tensor)");
  library.def("group_mean_backward(Tensor grad, Tensor index) -> Tensor");
  library.def(
      "pool_gaussians(Tensor mu, Tensor logvar, Tensor groups, SymInt num_groups, bool product)"
      " -> (Tensor, Tensor, Tensor)");
  library.def(
      "pool_gaussians_backward(Tensor grad_pooled_mu, Tensor grad_pooled_logvar, Tensor mu,"
      " Tensor logvar, Tensor groups, Tensor index, Tensor pooled_mu, Tensor pooled_logvar,"
      " bool product) -> (Tensor, Tensor)");
  library.def(
      "sample(Tensor mu, Tensor logvar, Tensor source, Tensor? prior_mu, Tensor? prior_logvar,"
      " Tensor? groups, SymInt group_dims, SymInt num_groups) -> Tensor[]");
  library.def(
      "sample_backward(Tensor? grad_z, Tensor? grad_kl, Tensor mu, Tensor logvar, Tensor noise,"
      " Tensor? prior_mu, Tensor? prior_logvar, Tensor? index, SymInt group_dims, bool for_noise,"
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
  library.def("fold_patches_(Tensor(a!) out, Tensor patches) -> ()");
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
  module.attr("amd_processor") = bool(__builtin_cpu_is("amd"));
  module.attr("bfloat16_instructions") = bool(__builtin_cpu_supports("avx512bf16"));
#else
  module.attr("amd_processor") = false;
  module.attr("bfloat16_instructions") = false;
#endif
}
