#include "bindings/python/handle.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>
#include <list>

#include "bindings/python/gil.h"
#include "roundel/errors.h"

namespace nb = nanobind;

namespace roundel::python {
namespace {

/// How often a blocked call lets Python's signal handlers run.
constexpr std::chrono::milliseconds kSignalInterval(50);

bool is_copy(const LentArray& lent) { return !lent.array.is(lent.original); }

/// Operations whose handles are gone. Their arrays are released by a later call, because the
/// progress thread must never wait for the GIL.
std::list<Loan>& abandoned() {
  static auto* const loans = new std::list<Loan>;
  return *loans;
}

nb::object to_python(const Form& form, bool returns_splits, const Loan& loan, Result result) {
  if (form.collective == Collective::kJoin) return nb::int_(result.last_joined);
  if (form.collective == Collective::kReceive) {
    if (is_copy(loan.arrays[0])) form.library->copy_back(loan.arrays[0]);
    return nb::int_(result.source);
  }
  if (form.collective > Collective::kReducescatter) return nb::none();
  const auto one_or_list = [&](const auto& item) -> nb::object {
    if (!form.grouped) return item(0);
    nb::list items;
    for (std::size_t index = 0; index < loan.arrays.size(); ++index) items.append(item(index));
    return items;
  };
  nb::object outputs = one_or_list([&](std::size_t index) {
    if (!loan.outputs.empty()) return loan.outputs[index];
    const LentArray& array = loan.arrays[index];
    if (!form.in_place) return form.library->adopt(array, result, index);
    if (is_copy(array)) form.library->copy_back(array);
    return array.original;
  });
  if (!returns_splits) return outputs;
  const nb::object received = one_or_list([&](std::size_t index) {
    const Splits& splits = result.received_splits[index];
    const bool fits = std::ranges::max(splits) <= std::numeric_limits<std::int32_t>::max();
    return form.library->integers(splits, fits ? DType::kInt32 : DType::kInt64);
  });
  return nb::make_tuple(outputs, received);
}

class Handle {
 public:
  Handle(Form form, bool returns_splits, Loan loan)
      : form_(form), returns_splits_(returns_splits), loan_(std::move(loan)) {}
  Handle(Handle&&) = default;
  ~Handle() {
    if (!form_.blocking && form_.in_place && std::ranges::any_of(loan_.arrays, is_copy)) {
      const nb::error_scope unwinding;
      if (PyErr_WarnEx(PyExc_RuntimeWarning,
                       "a handle was dropped unsynchronized, so an array that is not row-major "
                       "where the engine can reach it did not get its result",
                       1) != 0) {
        PyErr_WriteUnraisable(nullptr);
      }
    }
    if (!loan_.pending.done()) abandoned().push_back(std::move(loan_));
  }

  bool done() {
    if (busy_ || !loan_.pending.done()) return false;
    const Claim claim(busy_);
    collect();
    return true;
  }

  nb::object wait() {
    if (busy_) throw UsageError("another thread is already waiting for this operation");
    const Claim claim(busy_);
    while (!loan_.pending.done()) {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      const ReleasedGil released;
      loan_.pending.wait_for(kSignalInterval);
    }
    collect();
    if (error_) std::rethrow_exception(error_);
    return value_;
  }

 private:
  /// Keeps other threads out while the GIL is released, as copying an array also does.
  struct Claim {
    explicit Claim(bool& flag) : busy(flag) { busy = true; }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim() { busy = false; }
    bool& busy;
  };

  void collect() {
    if (!value_.is_valid() && !error_) {
      try {
        value_ = to_python(form_, returns_splits_, loan_, loan_.pending.wait());
      } catch (...) {
        error_ = std::current_exception();
      }
      loan_.arrays.clear();
      loan_.outputs.clear();
    }
    // Every time, since each caller may be on a stream of its own.
    if (loan_.stream.is_valid() && !error_) form_.library->follow(loan_.stream, value_);
  }

  Form form_;
  bool returns_splits_;
  Loan loan_;
  bool busy_ = false;
  nb::object value_;
  std::exception_ptr error_;
};

}  // namespace

nb::object submit(const Group& group, const Form& form, bool returns_splits, Request&& request,
                  Loan&& loan) {
  if (!form.blocking) {
    loan.pending = group.start(std::move(request));
    return nb::cast(Handle(form, returns_splits, std::move(loan)));
  }
  {
    const ReleasedGil released;
    loan.pending = group.attempt(std::move(request), kSignalInterval);
  }
  if (loan.pending.done() && !loan.stream.is_valid()) {
    return to_python(form, returns_splits, loan, loan.pending.wait());
  }
  return Handle(form, returns_splits, std::move(loan)).wait();
}

void release_abandoned_calls() {
  if (abandoned().empty()) return;
  // Releasing an array can run arbitrary Python, which may come back here, so the list is left in
  // order first. Operations mostly end in order, so looking at the front keeps this cheap.
  std::list<Loan> ended;
  while (!abandoned().empty() && abandoned().front().pending.done()) {
    ended.splice(ended.end(), abandoned(), abandoned().begin());
  }
  // One that is slow to end must not hold up those behind it for good.
  if (abandoned().size() > 1) {
    abandoned().splice(abandoned().end(), abandoned(), abandoned().begin());
  }
}

void bind_handle(nb::module_& module) {
  nb::class_<Handle>(module, "Handle", "An operation in flight.")
      .def("done", &Handle::done, "Whether it has succeeded or failed. Never blocks.")
      .def("wait", &Handle::wait,
           "Blocks until it ends, and returns its result or raises its error.");
}

}  // namespace roundel::python
