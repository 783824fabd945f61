#include "bindings/python/call.h"

#include <cstdint>
#include <vector>

#include <fmt/core.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/handle.h"
#include "bindings/python/numpy.h"
#include "bindings/python/outputs.h"
#include "roundel/roundel.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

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
                nb::handle root, nb::handle splits, nb::handle into, nb::handle out) {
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
    } else if (!out.is_none()) {
      loan.outputs = {demand_output(*form.library, group, out, request)};
    }
    if (loan.outputs.empty() && !form.in_place) {
      reserve_likely_outputs(*form.library, group, loan.arrays, request);
    }
  } catch (const std::exception& error) {
    group.decline(form.collective, request.name, error.what());
    throw;
  }

  const bool returns_splits = form.counts_rows || (form.collective == Collective::kAlltoall &&
                                                   !(form.blocking && splits.is_none()));
  return submit(group, form, returns_splits, std::move(request), std::move(loan));
}

}  // namespace

void bind_call(nb::module_& module) {
  nb::enum_<Collective>(module, "Collective")
      .value("ALLREDUCE", Collective::kAllreduce)
      .value("ALLGATHER", Collective::kAllgather)
      .value("BROADCAST", Collective::kBroadcast)
      .value("ALLTOALL", Collective::kAlltoall)
      .value("REDUCESCATTER", Collective::kReducescatter)
      .value("OPTIMIZER_STEP", Collective::kOptimizerStep)
      .value("SEND", Collective::kSend)
      .value("RECEIVE", Collective::kReceive)
      .value("BARRIER", Collective::kBarrier)
      .value("JOIN", Collective::kJoin);

  nb::class_<Form>(module, "Form")
      .def(nb::init<Collective, bool, bool, bool, bool, bool, bool, Library*>(), "collective"_a,
           nb::kw_only(), "in_place"_a = false, "grouped"_a = false, "blocking"_a = true,
           "skip_joined"_a = false, "counts_rows"_a = false, "staged"_a = false,
           "library"_a = nb::cast(load_numpy(), nb::rv_policy::reference));

  module.def("call", &call, "group"_a, "form"_a, "tensors"_a.none() = nb::none(),
             "name"_a.none() = nb::none(), "op"_a.none() = nb::none(),
             "prescale"_a.none() = nb::none(), "postscale"_a.none() = nb::none(),
             "compression"_a.none() = nb::none(), "root"_a.none() = nb::none(),
             "splits"_a.none() = nb::none(), "into"_a.none() = nb::none(),
             "out"_a.none() = nb::none());
}

}  // namespace roundel::python
