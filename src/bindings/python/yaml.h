#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds the reader of YAML.
void bind_yaml(nanobind::module_& module);

}  // namespace roundel::python
