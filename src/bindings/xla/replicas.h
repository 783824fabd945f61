#pragma once

#include "bindings/xla/call.h"

namespace roundel::xla {

/// Counts a step of a model, and reports its weights if that is due; see roundel/replicas.h.
///
/// Takes the token and the weights, and returns the token alone. The attributes are `process_set`,
/// `model` and `passes` (i64), `manifest` (string), and two switches (i64):
///   with_gradients   the weights are followed by a gradient for each
///   until_broadcast  the call does nothing once the set has had a broadcast
void check_replicas(const Call& call);

}  // namespace roundel::xla
