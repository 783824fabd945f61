#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Starting through a store that is written in Python.
void bind_store(nanobind::module_& module);

}  // namespace roundel::python
