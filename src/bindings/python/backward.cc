#include "bindings/python/backward.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <nanobind/stl/vector.h>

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

using Positions = std::vector<std::size_t>;

/// The parameters that a pass has reached so far, by their positions in a list.
class Arrivals {
 public:
  Arrivals(std::size_t n_parameters, nb::callable on_full)
      : on_full_(std::move(on_full)), awaited_by_(n_parameters) {}

  [[nodiscard]] const Positions& order() const { return order_; }

  void add(std::size_t position) {
    order_.push_back(position);
    const auto bucket = std::exchange(awaited_by_.at(position), std::nullopt);
    if (bucket && --missing_[*bucket] == 0) on_full_(*bucket);
  }

  Positions take() {
    await_buckets();
    return std::exchange(order_, {});
  }

  void expect(std::vector<Positions> buckets) {
    awaited_by_.assign(awaited_by_.size(), std::nullopt);
    buckets_ = std::move(buckets);
    await_buckets();
  }

 private:
  void await_buckets() {
    missing_.resize(buckets_.size());
    for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
      missing_[bucket] = buckets_[bucket].size();
      for (const std::size_t position : buckets_[bucket]) awaited_by_.at(position) = bucket;
    }
  }

  nb::callable on_full_;
  Positions order_;
  std::vector<Positions> buckets_;
  /// By position, the bucket that still lacks this parameter.
  std::vector<std::optional<std::size_t>> awaited_by_;
  std::vector<std::size_t> missing_;
};

struct Hook {
  nb::object detector;
  nb::object arrivals;
  std::size_t position;

  void operator()(nb::handle /*parameter*/) const {
    nb::inst_ptr<PassDetector>(detector)->notice();
    nb::inst_ptr<Arrivals>(arrivals)->add(position);
  }
};

nb::list as_list(nb::handle values) {
  return nb::isinstance<nb::list>(values) ? nb::borrow<nb::list>(values) : nb::list(values);
}

/// Python would touch each object, and a model's parameters are seldom in the cache.
bool are_same_objects(nb::handle left_values, nb::handle right_values) {
  const nb::list left = as_list(left_values);
  const nb::list right = as_list(right_values);
  if (left.size() != right.size()) return false;
  for (Py_ssize_t index = 0; std::cmp_less(index, left.size()); ++index) {
    if (PyList_GetItem(left.ptr(), index) != PyList_GetItem(right.ptr(), index)) return false;
  }
  return true;
}

}  // namespace

void bind_backward(nb::module_& module) {
  module.def("are_same_objects", &are_same_objects);

  nb::class_<Hook>(module, "Hook").def("__call__", &Hook::operator());

  nb::class_<Arrivals>(module, "Arrivals")
      .def(nb::init<std::size_t, nb::callable>(), "n_parameters"_a, "on_full"_a)
      .def_prop_ro("order", &Arrivals::order)
      .def("take", &Arrivals::take, "Returns `order`, and makes ready for the next pass.")
      .def(
          "expect", &Arrivals::expect, "buckets"_a,
          "In each pass, `on_full` gets the index of a bucket once all its positions are reached.");

  nb::class_<PassDetector>(module, "PassDetector")
      .def(nb::init<nb::callable, nb::callable>(), "current_pass"_a, "on_new_pass"_a)
      .def("notice", &PassDetector::notice, "Calls `on_new_pass`, unless it has for this pass.")
      .def(
          "hook",
          [](nb::handle_t<PassDetector> self, nb::handle_t<Arrivals> arrivals,
             std::size_t position) {
            return Hook{.detector = nb::borrow(self),
                        .arrivals = nb::borrow(arrivals),
                        .position = position};
          },
          "arrivals"_a, "position"_a, "A hook that notices, and adds `position` to `arrivals`.");
}

}  // namespace roundel::python
