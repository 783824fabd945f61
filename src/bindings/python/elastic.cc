#include "bindings/python/elastic.h"

#include <list>
#include <memory>
#include <utility>
#include <vector>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "state/state_store.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

using state::Commit;
using state::Mark;
using state::StateStore;

/// Lends `bytes` objects to the store's thread, which never takes the GIL.
class LendingStore {
 public:
  explicit LendingStore(bool leads) : store_(Environment::of_this_process(), leads) {}

  [[nodiscard]] const StateStore& store() const { return store_; }

  [[nodiscard]] nb::tuple search(std::uint64_t state) const {
    StateStore::Search found;
    {
      const ReleasedGil released;
      found = store_.search(state);
    }
    const std::string& bytes = found.contents.bytes;
    return nb::make_tuple(nb::make_tuple(found.id.run, found.id.number),
                          nb::bytearray(bytes.data(), bytes.size()), found.contents.sizes,
                          found.last_number, found.found_damage);
  }

  void submit(std::uint64_t state, std::uint64_t run, std::uint64_t number,
              std::vector<nb::bytes> parts) {
    auto commit = std::make_shared<Commit>();
    commit->name = {.state = state, .id = {.run = run, .number = number}};
    for (const nb::bytes& part : parts) commit->parts.emplace_back(part.c_str(), part.size());
    loans_.emplace_back(commit, std::move(parts));
    store_.submit(std::move(commit));
    take_back();
  }

  std::optional<bool> flush(int milliseconds) {
    std::optional<bool> stored;
    {
      const ReleasedGil released;
      stored = store_.flush(std::chrono::milliseconds(milliseconds));
    }
    take_back();
    return stored;
  }

 private:
  void take_back() {
    loans_.remove_if([](const auto& loan) { return loan.first.expired(); });
  }

  std::list<std::pair<std::weak_ptr<const Commit>, std::vector<nb::bytes>>> loans_;
  StateStore store_;  // Last, so that its thread ends before the loans do.
};

void tell_launcher(Mark mark) { StateStore::tell_launcher(mark, Environment::of_this_process()); }

}  // namespace

void bind_elastic(nb::module_& module) {
  nb::class_<LendingStore>(module, "StateStore")
      .def(nb::init<bool>(), "leads"_a)
      .def_static("is_wanted", [] { return StateStore::is_wanted(Environment::of_this_process()); })
      .def_static("tell_handed_over", [] { tell_launcher(Mark::kHandedOver); })
      .def_static("tell_refused", [] { tell_launcher(Mark::kRefused); })
      .def_prop_ro("folder",
                   [](const LendingStore& self) {
                     return nb::steal(PyUnicode_DecodeFSDefault(self.store().folder().c_str()));
                   })
      .def_prop_ro("run", [](const LendingStore& self) { return self.store().run(); })
      .def("search", &LendingStore::search, "state"_a)
      .def("submit", &LendingStore::submit, "state"_a, "run"_a, "number"_a, "parts"_a)
      .def("flush", &LendingStore::flush, "milliseconds"_a)
      .def("is_asked_to_resize",
           [](const LendingStore& self) { return self.store().is_asked_to_resize(); })
      .attr("HAND_OVER_STATUS") = state::kHandOverStatus;
}

}  // namespace roundel::python
