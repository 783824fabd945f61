#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

void bind_group(nanobind::module_& module);

}  // namespace roundel::python
