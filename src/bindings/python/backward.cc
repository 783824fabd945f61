#include "bindings/python/backward.h"

#include <cstdint>
#include <utility>

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

class PassDetector {
 public:
  PassDetector(nb::callable current_pass, nb::callable on_new_pass)
      : current_pass_(std::move(current_pass)), on_new_pass_(std::move(on_new_pass)) {}

  void notice() {
    const auto pass = nb::cast<std::int64_t>(current_pass_());
    if (pass != kNoPass && std::exchange(latest_, pass) != pass) on_new_pass_();
  }

 private:
  static constexpr std::int64_t kNoPass = -1;

  nb::callable current_pass_;
  nb::callable on_new_pass_;
  // A pass that raises never ends, so a flag would stay set where this number goes stale.
  std::int64_t latest_ = kNoPass;
};

struct Hook {
  nb::object detector;
  nb::set reached;
  nb::int_ position;

  void operator()(nb::handle /*parameter*/) {
    reached.add(position);
    nb::inst_ptr<PassDetector>(detector)->notice();
  }
};

}  // namespace

void bind_backward(nb::module_& module) {
  nb::class_<Hook>(module, "Hook").def("__call__", &Hook::operator());

  nb::class_<PassDetector>(module, "PassDetector")
      .def(nb::init<nb::callable, nb::callable>(), "current_pass"_a, "on_new_pass"_a)
      .def("notice", &PassDetector::notice, "Calls `on_new_pass`, unless it has for this pass.")
      .def(
          "hook",
          [](nb::handle_t<PassDetector> self, nb::set reached, nb::int_ position) {
            return Hook{.detector = nb::borrow(self),
                        .reached = std::move(reached),
                        .position = std::move(position)};
          },
          "reached"_a, "position"_a, "A hook that adds `position` to `reached`, and notices.");
}

}  // namespace roundel::python
