#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds `Form`, `Handle` and `call`, through which Python runs every collective.
void bind_call(nanobind::module_& module);

/// Lets go of the arrays of operations that have ended after their handles were dropped.
void release_abandoned_calls();

}  // namespace roundel::python
