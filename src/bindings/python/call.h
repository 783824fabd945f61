#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds `Form` and `call`, through which Python runs every collective.
void bind_call(nanobind::module_& module);

}  // namespace roundel::python
