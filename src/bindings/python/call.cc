#include "bindings/python/call.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>
#include <list>
#include <vector>

#include <fmt/core.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "bindings/python/numpy.h"
#include "bindings/python/outputs.h"
#include "roundel/roundel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

/// How often a blocked call lets Python's signal handlers run.
constexpr std::chrono::milliseconds kSignalInterval(50);

/// Which of the public functions is calling.
struct Form {
  Collective collective;
  bool in_place;
  bool grouped;
  bool blocking;
  bool skip_joined;
  /// An allgather returns the rows from each member too, as an alltoall does.
  bool counts_rows;
  /// The arrays are copies of some on a GPU, and so pair with those that other ranks have there.
  bool staged;
  Library* library;
};

struct Loan {
  std::vector<LentArray> arrays;
  /// The caller's arrays that receive the outputs, one for each of `arrays`, or none.
  std::vector<nb::object> outputs;
  /// The library's CUDA stream, if any array is on a GPU.
  nb::object stream;
  /// Declared last, so that the stream waits for the operation before the arrays are released.
  Pending pending;
};

bool is_copy(const LentArray& lent) { return !lent.array.is(lent.original); }

/// Operations whose handles are gone. Their arrays are released by a later call, because the
/// progress thread must never wait for the GIL.
std::list<Loan>& abandoned() {
  static auto* const loans = new std::list<Loan>;
  return *loans;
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
        value_ = to_python(loan_.pending.wait());
      } catch (...) {
        error_ = std::current_exception();
      }
      loan_.arrays.clear();
      loan_.outputs.clear();
    }
    // Every time, since each caller may be on a stream of its own.
    if (loan_.stream.is_valid() && !error_) form_.library->follow(loan_.stream, value_);
  }

  template <typename Item>
  [[nodiscard]] nb::object one_or_list(Item item) const {
    if (!form_.grouped) return item(0);
    nb::list items;
    for (std::size_t index = 0; index < loan_.arrays.size(); ++index) items.append(item(index));
    return items;
  }

  [[nodiscard]] nb::object to_python(Result result) const {
    if (form_.collective == Collective::kBarrier) return nb::none();
    if (form_.collective == Collective::kJoin) return nb::int_(result.last_joined);
    nb::object outputs = one_or_list([&](std::size_t index) {
      if (!loan_.outputs.empty()) return loan_.outputs[index];
      const LentArray& array = loan_.arrays[index];
      if (!form_.in_place) return form_.library->adopt(array, result, index);
      if (is_copy(array)) form_.library->copy_back(array);
      return array.original;
    });
    if (!returns_splits_) return outputs;
    const nb::object received = one_or_list([&](std::size_t index) {
      const Splits& splits = result.received_splits[index];
      const bool fits = std::ranges::max(splits) <= std::numeric_limits<std::int32_t>::max();
      return form_.library->integers(splits, fits ? DType::kInt32 : DType::kInt64);
    });
    return nb::make_tuple(outputs, received);
  }

  Form form_;
  bool returns_splits_;
  Loan loan_;
  bool busy_ = false;
  nb::object value_;
  std::exception_ptr error_;
};

template <typename Value>
Value convert(nb::handle value, const char* requirement) {
  Value converted{};
  if (!nb::try_cast(value, converted)) {
    throw UsageError(fmt::format("{}, not {}", requirement, nb::repr(value).c_str()));
  }
  return converted;
}

void read_reduction(nb::handle op, nb::handle prescale, nb::handle postscale,
                    nb::handle compression, Request& request) {
  request.op = static_cast<ReduceOp>(
      convert<std::uint8_t>(op, "op must be Average, Sum, Adasum, Min, Max or Product"));
  request.prescale = convert<double>(prescale, "prescale_factor must be a number");
  request.postscale = convert<double>(postscale, "postscale_factor must be a number");
  static const nb::handle wire = PyUnicode_InternFromString("wire");
  request.compression = static_cast<Compression>(
      convert<std::uint8_t>(nb::getattr(compression, wire, compression),
                            "compression must be Compression.none, fp16 or bf16"));
}

void read_tensors(const Form& form, nb::handle tensors, Request& request, Loan& loan) {
  std::vector<LentArray>& arrays = loan.arrays;
  Lending lending{.request = request, .in_place = form.in_place};
  const auto add = [&](nb::handle tensor) {
    arrays.push_back(form.library->lend(tensor, lending));
    if (form.staged) request.operands.back().memory = Memory::kStaged;
  };
  if (form.collective >= Collective::kBarrier) return;
  if (!form.grouped) {
    add(tensors);
  } else if (nb::isinstance<nb::list>(tensors) || nb::isinstance<nb::tuple>(tensors)) {
    arrays.reserve(nb::len(tensors));
    request.operands.reserve(nb::len(tensors));
    for (const nb::handle tensor : tensors) add(tensor);
  } else {
    throw UsageError(fmt::format("a grouped operation takes a list or tuple of arrays, not a {}",
                                 nb::inst_name(tensors).c_str()));
  }
  loan.stream = std::move(lending.stream);
}

void read_splits(const Form& form, nb::handle splits, Request& request) {
  std::vector<Splits> lists =
      form.grouped
          ? convert<std::vector<Splits>>(splits,
                                         "splits must hold a list of integers for each array")
          : std::vector<Splits>{convert<Splits>(splits, "splits must be a list of integers")};
  if (lists.size() != request.operands.size()) {
    throw UsageError(fmt::format("there are {} lists of splits for {} arrays", lists.size(),
                                 request.operands.size()));
  }
  for (std::size_t index = 0; index < lists.size(); ++index) {
    if (lists[index].empty()) throw UsageError("splits must have an entry for each rank");
    request.operands[index].splits = std::move(lists[index]);
  }
}

nb::object call(const Group& group, const Form& form, nb::handle tensors, nb::handle name,
                nb::handle op, nb::handle prescale, nb::handle postscale, nb::handle compression,
                nb::handle root, nb::handle splits, nb::handle into) {
  release_abandoned_calls();
  Request request{.collective = form.collective, .skip_joined = form.skip_joined};
  Loan loan;
  try {
    if (!name.is_none()) request.name = convert<std::string>(name, "name must be a string");
    if (form.collective == Collective::kAllreduce ||
        form.collective == Collective::kReducescatter) {
      read_reduction(op, prescale, postscale, compression, request);
    }
    if (form.collective == Collective::kBroadcast) {
      request.root = convert<int>(root, "root_rank must be an integer");
    }
    read_tensors(form, tensors, request, loan);
    if (!splits.is_none()) read_splits(form, splits, request);
    if (!into.is_none()) {
      loan.outputs = offer_outputs(*form.library, group, nb::cast<nb::list>(into), request);
    }
    if (request.cuda && loan.outputs.empty()) {
      reserve_likely_outputs(*form.library, group, loan.arrays, request);
    }
  } catch (const std::exception& error) {
    group.decline(form.collective, request.name, error.what());
    throw;
  }

  if (form.blocking) {
    const ReleasedGil released;
    loan.pending = group.attempt(std::move(request), kSignalInterval);
  } else {
    loan.pending = group.start(std::move(request));
  }
  const bool returns_splits = form.counts_rows || (form.collective == Collective::kAlltoall &&
                                                   !(form.blocking && splits.is_none()));
  Handle handle(form, returns_splits, std::move(loan));
  return form.blocking ? handle.wait() : nb::cast(std::move(handle));
}

}  // namespace

void release_abandoned_calls() {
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

void bind_call(nb::module_& module) {
  nb::enum_<Collective>(module, "Collective")
      .value("ALLREDUCE", Collective::kAllreduce)
      .value("ALLGATHER", Collective::kAllgather)
      .value("BROADCAST", Collective::kBroadcast)
      .value("ALLTOALL", Collective::kAlltoall)
      .value("REDUCESCATTER", Collective::kReducescatter)
      .value("BARRIER", Collective::kBarrier)
      .value("JOIN", Collective::kJoin);

  nb::class_<Form>(module, "Form")
      .def(nb::init<Collective, bool, bool, bool, bool, bool, bool, Library*>(), "collective"_a,
           nb::kw_only(), "in_place"_a = false, "grouped"_a = false, "blocking"_a = true,
           "skip_joined"_a = false, "counts_rows"_a = false, "staged"_a = false,
           "library"_a = nb::cast(load_numpy(), nb::rv_policy::reference));

  nb::class_<Handle>(module, "Handle", "An operation in flight.")
      .def("done", &Handle::done, "Whether it has succeeded or failed. Never blocks.")
      .def("wait", &Handle::wait,
           "Blocks until it ends, and returns its result or raises its error.");

  module.def("call", &call, "group"_a, "form"_a, "tensors"_a.none() = nb::none(),
             "name"_a.none() = nb::none(), "op"_a.none() = nb::none(),
             "prescale"_a.none() = nb::none(), "postscale"_a.none() = nb::none(),
             "compression"_a.none() = nb::none(), "root"_a.none() = nb::none(),
             "splits"_a.none() = nb::none(), "into"_a.none() = nb::none());
}

}  // namespace roundel::python
