#include "bindings/python/store.h"

#include <nanobind/stl/string.h>

#include "bindings/python/gil.h"
#include "bindings/python/interpreter.h"
#include "roundel/runtime.h"
#include "roundel/store.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

/// Borrows the object, which has the form of `roundel._core.runtime.Store`.
class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::handle store)
      : store_(store),
        host_(nb::cast<std::string>(store.attr("host"))),
        timeout_(nb::cast<double>(store.attr("timeout"))) {}

  void set(const std::string& key, const std::string& value) override {
    const nb::gil_scoped_acquire gil;
    store_.attr("set")(key, nb::bytes(value.data(), value.size()));
  }

  std::optional<std::string> get(const std::string& key) override {
    const nb::gil_scoped_acquire gil;
    const nb::object found = store_.attr("get")(key);
    if (found.is_none()) return std::nullopt;
    const auto value = nb::cast<nb::bytes>(found);
    return std::string(value.c_str(), value.size());
  }

  [[nodiscard]] std::string host() const override { return host_; }

  [[nodiscard]] std::optional<std::chrono::milliseconds> timeout() const override {
    // To PyTorch zero is for ever, and scripts also say that with more than a clock can add.
    constexpr std::chrono::years kForEver(10);
    if (timeout_.count() <= 0 || timeout_ > kForEver) return kForEver;
    return std::chrono::ceil<std::chrono::milliseconds>(timeout_);
  }

 private:
  nb::handle store_;
  std::string host_;
  std::chrono::duration<double> timeout_;
};

}  // namespace

void bind_store(nb::module_& module) {
  module.def(
      "init_through",
      [](nb::handle store, int rank, int size) {
        Config config = Config::from_environment(std::make_shared<PythonStore>(store), rank, size);
        const ReleasedGil released;
        config.interpreter = open_interpreter(size != 1);
        return init(config)->placement();
      },
      "store"_a, "rank"_a, "size"_a);
}

}  // namespace roundel::python
