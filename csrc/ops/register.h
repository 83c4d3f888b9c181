// The ops' implementations, for the schemas in module.cpp. Every back end compiles this same code.
#pragma once

#include "ops/adam.h"
#include "ops/images.h"
#include "ops/layers.h"
#include "ops/losses.h"
#include "ops/pooling.h"
#include "ops/sampling.h"

namespace groupdis {

template <class Library>
void register_ops(Library& library) {
#define GD_REGISTER(op) library.impl(#op, TORCH_BOX(&op))
  GD_REGISTER(group_mean);
  GD_REGISTER(group_mean_backward);
  GD_REGISTER(pool_gaussians);
  GD_REGISTER(pool_gaussians_backward);
  GD_REGISTER(sample);
  GD_REGISTER(sample_backward);
  GD_REGISTER(reconstruction_loss);
  GD_REGISTER(adversarial_loss);
  GD_REGISTER(bias_activation_);
  GD_REGISTER(bias_activation_backward);
  GD_REGISTER(fold_patches_);
  GD_REGISTER(adam_);
  GD_REGISTER(gather_images_);
#undef GD_REGISTER
}

}  // namespace groupdis
