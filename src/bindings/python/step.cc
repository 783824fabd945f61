#include "bindings/python/step.h"

#include <optional>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/handle.h"
#include "roundel/errors.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

/// Builds the request, from arrays that the engine can use where they lie.
class StepRequest {
 public:
  StepRequest(const Group& group, Library& library, Request& request, Loan& loan)
      : group_(group), library_(library), request_(request), loan_(loan) {}

  /// From (weights, gradient, splits, rule, first moment, second moment, master).
  void add(const nb::tuple& entry) {
    Operand operand = lend(entry[0], /*written=*/true);
    operand.splits = nb::cast<Splits>(entry[2]);
    const std::size_t count = element_count(operand.shape);
    const auto owned = static_cast<std::size_t>(operand.splits.at(group_.rank()));
    operand.shape.assign(1, static_cast<std::int64_t>(count));

    const Operand& gradient = lend(entry[1], /*written=*/false);
    require(gradient, operand.dtype, request_.inputs_are_reduced ? owned : count, "a gradient");
    operand.input = gradient.input;

    const auto state = [&](nb::handle array) -> float* {
      if (array.is_none()) return nullptr;
      const Operand& values = lend(array, /*written=*/true);
      require(values, DType::kFloat32, owned, "the state");
      return static_cast<float*>(values.output);
    };
    OptimizerStep& step = request_.steps.emplace_back(nb::cast<const OptimizerStep&>(entry[3]));
    step.first_moment = state(entry[4]);
    step.second_moment = state(entry[5]);
    step.master = state(entry[6]);
    request_.operands.push_back(std::move(operand));
  }

 private:
  /// Valid until the next call.
  const Operand& lend(nb::handle array, bool written) {
    scratch_.operands.clear();
    Lending lending{.request = scratch_, .in_place = written};
    const LentArray& lent = loan_.arrays.emplace_back(library_.lend(array, lending));
    const Operand& operand = scratch_.operands.back();
    if (operand.memory != Memory::kHost || (written && !lent.array.is(lent.original))) {
      throw UsageError("a step needs its weights and state row-major, in host memory");
    }
    return operand;
  }

  static void require(const Operand& operand, DType dtype, std::size_t count, const char* what) {
    if (operand.dtype == dtype && element_count(operand.shape) == count) return;
    throw UsageError(std::string(what) +
                     " of a step has another type or size than its weights need");
  }

  const Group& group_;
  Library& library_;
  Request& request_;
  Loan& loan_;
  Request scratch_;
};

void optimizer_step(const Group& group, const Form& form, const nb::list& entries, std::string name,
                    int op, double prescale, double postscale, bool inputs_are_reduced) {
  Request request{.collective = Collective::kOptimizerStep,
                  .name = std::move(name),
                  .op = static_cast<ReduceOp>(op),
                  .prescale = prescale,
                  .postscale = postscale,
                  .inputs_are_reduced = inputs_are_reduced};
  Loan loan;
  try {
    StepRequest builder(group, *form.library, request, loan);
    for (const nb::handle entry : entries) builder.add(nb::cast<nb::tuple>(entry));
  } catch (const std::exception& error) {
    group.decline(request.collective, request.name, error.what());
    throw;
  }
  submit(group, form, false, std::move(request), std::move(loan));
}

/// Adds 1 to a count of steps and returns the sum, unless it is not one float32 in host memory.
std::optional<double> count_step(const Form& form, nb::handle count) {
  Request request;
  Lending lending{.request = request, .in_place = true};
  const LentArray lent = form.library->lend(count, lending);
  const Operand& operand = request.operands.front();
  if (operand.memory != Memory::kHost || !lent.array.is(lent.original) ||
      operand.dtype != DType::kFloat32 || element_count(operand.shape) != 1 ||
      operand.output == nullptr) {
    return std::nullopt;
  }
  float& stored = *static_cast<float*>(operand.output);
  const double step = double{stored} + 1;
  stored = static_cast<float>(step);
  return step;
}

}  // namespace

void bind_step(nb::module_& module) {
  nb::class_<OptimizerStep>(module, "StepRule", "See OptimizerStep in roundel/request.h.")
      .def(
          "__init__",
          [](OptimizerStep* self, bool adam, bool maximize, bool nesterov, double rate,
             double weight_decay, double decoupled_decay, double beta1, double dampening,
             double beta2, double root_scale, double epsilon) {
            using Rule = OptimizerStep::Rule;
            new (self) OptimizerStep{adam ? Rule::kAdam : Rule::kSgd,
                                     maximize,
                                     nesterov,
                                     rate,
                                     weight_decay,
                                     decoupled_decay,
                                     beta1,
                                     dampening,
                                     beta2,
                                     root_scale,
                                     epsilon};
          },
          nb::kw_only(), "adam"_a = false, "maximize"_a = false, "nesterov"_a = false, "rate"_a,
          "weight_decay"_a = 0, "decoupled_decay"_a = 0, "beta1"_a = 0, "dampening"_a = 0,
          "beta2"_a = 0, "root_scale"_a = 1, "epsilon"_a = 0);
  module.def("count_step", &count_step);
  module.def("optimizer_step", &optimizer_step);
}

}  // namespace roundel::python
