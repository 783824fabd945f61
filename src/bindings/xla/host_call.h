#pragma once

// Lets a compiled function call Python, which TensorFlow's XLA has no way to do.

#include "bindings/xla/call.h"

namespace roundel::xla {

/// Takes the token and tensors, and returns the token alone. Passes the attribute `function` (i64)
/// to what `roundel_xla_serve_host_calls` was given, which may read the tensors and fail the call.
void call_host(const Call& call);

}  // namespace roundel::xla
