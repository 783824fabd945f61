#include "bindings/python/group.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "bindings/python/handle.h"
#include "roundel/roundel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

nb::object transmit(const Group& group, const Form& form, nb::handle tensor, int peer,
                    std::uint32_t tag) {
  release_abandoned_calls();
  Request request{.collective = form.collective, .peer = peer, .tag = tag};
  Lending lending{.request = request, .in_place = form.in_place};
  Loan loan;
  loan.arrays.push_back(form.library->lend(tensor, lending));
  loan.stream = std::move(lending.stream);
  return submit(group, form, /*returns_splits=*/false, std::move(request), std::move(loan));
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def_prop_ro("id", &Group::id)
      .def_prop_ro("ranks", &Group::ranks)
      .def_prop_ro("hosts",
                   [](const Group& group) { return current_runtime()->count_hosts(group); })
      .def_prop_ro("included", &Group::included)
      .def_prop_ro("rank", &Group::rank)
      .def("decline", &Group::decline, "collective"_a, "name"_a, "reason"_a)
      .def("set_timeout", &Group::set_timeout, "timeout"_a)
      .def("leave", &Group::leave, "reason"_a, nb::call_guard<ReleasedGil>());

  module.def(
      "make_group",
      [](std::vector<int> ranks) { return current_runtime()->make_group(std::move(ranks)); },
      "ranks"_a, nb::call_guard<ReleasedGil>());
  module.def("transmit", &transmit, "group"_a, "form"_a, "tensor"_a, "peer"_a, "tag"_a);
}

}  // namespace roundel::python
