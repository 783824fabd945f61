#include "bindings/python/replicas.h"

#include <algorithm>
#include <vector>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "bindings/python/library.h"
#include "bindings/python/numpy.h"
#include "roundel/errors.h"
#include "roundel/replicas.h"
#include "roundel/runtime.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

nb::bytes sketch(nb::handle weights, std::size_t block, Library& library) {
  Request request;
  Lending lending{.request = request};
  const LentArray lent = library.lend(weights, lending);
  const Operand& operand = request.operands.front();
  if (operand.memory == Memory::kCuda) throw UsageError("these weights are not in host memory");
  std::vector<float> sketches;
  {
    const ReleasedGil released;
    append_sketches({operand.input, operand.dtype, operand.shape}, block, sketches);
  }
  return nb::bytes(sketches.data(), sketches.size() * sizeof(float));
}

void report(ReplicaCheck& check, std::uint64_t model, std::int64_t ticket,
            std::string_view manifest, const nb::bytes& bytes) {
  std::vector<float> sketches(bytes.size() / sizeof(float));
  std::copy_n(bytes.c_str(), sketches.size() * sizeof(float),
              reinterpret_cast<char*>(sketches.data()));
  check.report(model, ticket, manifest, sketches);
}

}  // namespace

void bind_replicas(nb::module_& module) {
  nb::class_<ReplicaCheck>(module, "ReplicaCheck")
      .def_ro_static("LAST_TICKET", &ReplicaCheck::kLastTicket)
      .def("count_step", &ReplicaCheck::count_step, "model"_a, "passes"_a)
      .def("report", &report, "model"_a, "ticket"_a, "manifest"_a, "sketches"_a)
      .def("conclude", &ReplicaCheck::conclude)
      .def("steps", &ReplicaCheck::steps)
      .def_prop_ro("broadcasts", &ReplicaCheck::broadcasts);
  module.def("replica_check",
             [](const Group& group) { return current_runtime()->replica_check(group.id()); });
  module.def("checks_replicas", [] { return current_runtime()->config().check_replicas; });
  module.def("sketch", &sketch, "weights"_a, "block"_a,
             "library"_a = nb::cast(load_numpy(), nb::rv_policy::reference));
  module.def("sketch_block", &sketch_block);
  module.def("sketch_coefficients", &sketch_coefficients);
  module.attr("SKETCH_COLUMNS") = kSketchColumns;
  module.attr("SKETCH_PROJECTIONS") = kSketchProjections;
}

}  // namespace roundel::python
