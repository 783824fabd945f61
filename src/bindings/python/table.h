#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds the readers of text files and tables.
void bind_table(nanobind::module_& module);

}  // namespace roundel::python
