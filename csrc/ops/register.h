// The ops' implementations, for the schemas in module.cpp. Every back end compiles this same code.
#pragma once

#include "ops/adam.h"
#include "ops/fellows.h"
#include "ops/images.h"
#include "ops/layers.h"
#include "ops/losses.h"
#include "ops/pairs.h"
#include "ops/pooling.h"
#include "ops/sampling.h"
#include "ops/statistics.h"

namespace groupdis {

template <class Library>
void register_ops(Library& library) {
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
  GD_REGISTER(adversarial_game);
  GD_REGISTER(scale_);
  GD_REGISTER(pair_loss);
  GD_REGISTER(compare_fellows);
  GD_REGISTER(compare_fellows_backward);
  GD_REGISTER(standardize);
  GD_REGISTER(standardize_backward);
  GD_REGISTER(track_signal_);
  GD_REGISTER(adam_);
  GD_REGISTER(gather_images_);
}

}  // namespace groupdis
