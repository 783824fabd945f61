#pragma once

// The kernels that check replicas as they train; see roundel/replicas.h. All have the attributes
// `process_set`, `model`, `passes`, `block` and `manifest`.

#include "bindings/tensorflow/c_api.h"

namespace roundel::tensorflow {

void* create_replica_kernel(TF_OpKernelConstruction* construction) noexcept;
void delete_replica_kernel(void* kernel) noexcept;

/// Outputs whether a report is due, and its ticket.
void count_step(void* kernel, TF_OpKernelContext* context) noexcept;
/// Outputs the sketches of its input.
void sketch_weights(void* kernel, TF_OpKernelContext* context) noexcept;
/// Takes the ticket and the sketches of the whole model.
void report_sketches(void* kernel, TF_OpKernelContext* context) noexcept;

}  // namespace roundel::tensorflow
