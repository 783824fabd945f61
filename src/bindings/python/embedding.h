#pragma once

#include <nanobind/nanobind.h>

namespace roundel::python {

/// Adds the planner of embedding tables, and what moves between the shards of a layer.
void bind_embedding(nanobind::module_& module);

}  // namespace roundel::python
