#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds what roundel/replicas.h declares. Sketches are bytes.
void bind_replicas(nanobind::module_& module);

}  // namespace roundel::python
