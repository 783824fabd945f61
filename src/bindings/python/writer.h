#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds the writer of predictions.
void bind_writer(nanobind::module_& module);

}  // namespace roundel::python
