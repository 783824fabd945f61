#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/backward.h"
#include "bindings/python/call.h"
#include "bindings/python/checkpoint.h"
#include "bindings/python/elastic.h"
#include "bindings/python/embedding.h"
#include "bindings/python/errors.h"
#include "bindings/python/gil.h"
#include "bindings/python/group.h"
#include "bindings/python/handle.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/library.h"
#include "bindings/python/replicas.h"
#include "bindings/python/step.h"
#include "bindings/python/store.h"
#include "bindings/python/table.h"
#include "bindings/python/torch.h"
#include "bindings/python/writer.h"
#include "bindings/python/yaml.h"
#include "core/launchers.h"
#include "roundel/roundel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

using WithoutGil = nb::call_guard<ReleasedGil>;

void bind_diagnosis(nb::module_& module) {
  module.def("fail", &fail, "cause"_a, WithoutGil());
  module.def(
      "start_timeline",
      [](const nb::bytes& path, bool mark_cycles) {
        const std::string file(path.c_str(), path.size());
        const ReleasedGil released;
        current_runtime()->start_timeline(file, mark_cycles);
      },
      "path"_a, "mark_cycles"_a);
  module.def("stop_timeline", [] { current_runtime()->stop_timeline(); }, WithoutGil());
}

/// Nothing if `init` would refuse the launcher. Its ranks can still meet through a store.
std::optional<Config> read_known_launcher() {
  try {
    Config config;
    read_launcher(Environment::of_this_process(), config);
    return config;
  } catch (const UsageError&) {
    return std::nullopt;
  }
}

void bind_runtime(nb::module_& module) {
  nb::class_<Placement>(module, "Placement")
      .def_ro("rank", &Placement::rank)
      .def_ro("size", &Placement::size)
      .def_ro("local_rank", &Placement::local_rank)
      .def_ro("local_size", &Placement::local_size)
      .def_ro("cross_rank", &Placement::cross_rank)
      .def_ro("cross_size", &Placement::cross_size)
      .def_ro("homogeneous", &Placement::homogeneous);

  module.def("version", &version);
  module.def(
      "init",
      [](std::optional<std::vector<int>> ranks) {
        if (is_initialized()) return init()->placement();
        Config config = Config::from_environment();
        if (ranks) config.members = std::move(*ranks);
        config.interpreter = open_interpreter(config.placement.size != 1);
        return init(config)->placement();
      },
      "ranks"_a.none(), WithoutGil());
  module.def("bucket_bytes", [] { return current_runtime()->config().bucket_bytes.value_or(-1); });
  module.def("launcher_size", [] { return Config::from_environment().placement.size; });
  module.def("known_launcher_size", []() -> std::optional<int> {
    const std::optional<Config> launched = read_known_launcher();
    return launched ? std::optional(launched->placement.size) : std::nullopt;
  });
  module.def("mpi_launched", [] {
    const std::optional<Config> launched = read_known_launcher();
    return launched && provides_mpi(launched->launcher);
  });
  module.def("mpi_threads_supported", [] { return mpi_threads_supported(); });
  module.def("load_mpi", [] { load_mpi(); });
  module.def("start_mpi", [] { start_mpi(); }, WithoutGil());
  module.def("leave_mpi", &leave_mpi, WithoutGil());
  module.def("shutdown", [] {
    {
      const ReleasedGil released;
      // A signal handler may call this while its own thread is in `init`.
      if (is_initialized()) {
        shutdown();
        close_interpreter();
      }
    }
    release_abandoned_calls();
  });
  module.def("world", [] { return current_runtime()->world(); });
  module.def(
      "add_process_set",
      [](std::vector<int> ranks) { return current_runtime()->add_process_set(std::move(ranks)); },
      "ranks"_a, WithoutGil());
  module.def(
      "remove_process_set",
      [](const Group& group) { current_runtime()->remove_process_set(group); }, "group"_a,
      WithoutGil());
}

}  // namespace
}  // namespace roundel::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param): nanobind's signature.
  // Frameworks keep arrays alive past the interpreter's end, which is not ours to report.
  nb::set_leak_warnings(false);
  roundel::python::translate_errors();
  roundel::python::bind_library(module);
  module.def("load_torch", &roundel::python::load_torch, "staging"_a, nb::rv_policy::reference);
  roundel::python::bind_group(module);
  roundel::python::bind_handle(module);
  roundel::python::bind_call(module);
  roundel::python::bind_step(module);
  roundel::python::bind_table(module);
  roundel::python::bind_writer(module);
  roundel::python::bind_backward(module);
  roundel::python::bind_checkpoint(module);
  roundel::python::bind_elastic(module);
  roundel::python::bind_diagnosis(module);
  roundel::python::bind_runtime(module);
  roundel::python::bind_store(module);
  roundel::python::bind_replicas(module);
  roundel::python::bind_embedding(module);
  roundel::python::bind_yaml(module);
}
