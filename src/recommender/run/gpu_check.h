#pragma once

#include "recommender/cuda/device.h"
#include "recommender/model/model.h"

namespace roundel::recommender {

/// Takes one step of a small model on the GPUs and on the CPUs, with the optimizer and precision of
/// `options` and tables placed in every way. Stops the job if they differ by more than rounding.
/// Collective.
void check_against_cpu(gpu::Device& device, const Group& group, Interaction interaction,
                       const Model::Options& options);

}  // namespace roundel::recommender
