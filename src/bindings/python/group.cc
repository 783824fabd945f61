#include "bindings/python/group.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "roundel/roundel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_prop_ro("id", &Group::id)
      .def_prop_ro("ranks", &Group::ranks)
      .def_prop_ro("hosts",
                   [](const Group& group) { return current_runtime()->count_hosts(group); })
      .def_prop_ro("included", &Group::included)
      .def_prop_ro("rank", &Group::rank)
      .def("decline", &Group::decline, "collective"_a, "name"_a, "reason"_a);
}

}  // namespace roundel::python
