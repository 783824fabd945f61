#include "bindings/tensorflow/replicas.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "bindings/tensorflow/attributes.h"
#include "bindings/tensorflow/call.h"
#include "roundel/errors.h"
#include "roundel/replicas.h"
#include "roundel/runtime.h"

namespace roundel::tensorflow {
namespace {

struct Kernel {
  int process_set;
  int model;
  int passes;
  int block;
  std::string manifest;

  [[nodiscard]] std::shared_ptr<ReplicaCheck> check() const {
    return current_runtime()->replica_check(process_set);
  }
};

template <typename Body>
void run(void* kernel, TF_OpKernelContext* context, const Body& body) noexcept {
  const Call call(context);
  try {
    body(*static_cast<const Kernel*>(kernel), call);
  } catch (const std::exception&) {
    call.fail(std::current_exception());
  }
}

}  // namespace

void* create_replica_kernel(TF_OpKernelConstruction* construction) noexcept {
  try {
    const auto number = [&](const char* name) {
      return read_attr(tf().int_attr, construction, name);
    };
    return new Kernel{.process_set = number("process_set"),
                      .model = number("model"),
                      .passes = number("passes"),
                      .block = number("block"),
                      .manifest = read_text(construction, "manifest")};
  } catch (const std::exception&) {
    tf().fail_construction(construction, Status(std::current_exception()).get());
    return nullptr;
  }
}

void delete_replica_kernel(void* kernel) noexcept { delete static_cast<Kernel*>(kernel); }

void count_step(void* kernel, TF_OpKernelContext* context) noexcept {
  run(kernel, context, [](const Kernel& self, const Call& call) {
    std::optional<std::int64_t> ticket;
    if (const auto check = self.check()) ticket = check->count_step(self.model, self.passes);
    *static_cast<bool*>(call.allocate_output(0, {})) = ticket.has_value();
    *static_cast<std::int64_t*>(call.allocate_output(1, {})) = ticket.value_or(0);
  });
}

void sketch_weights(void* kernel, TF_OpKernelContext* context) noexcept {
  run(kernel, context, [](const Kernel& self, const Call& call) {
    std::vector<float> sketches;
    append_sketches(call.input(0), self.block, sketches);
    std::ranges::copy(sketches,
                      static_cast<float*>(call.allocate_output(0, {std::ssize(sketches)})));
  });
}

void report_sketches(void* kernel, TF_OpKernelContext* context) noexcept {
  run(kernel, context, [](const Kernel& self, const Call& call) {
    const ConstTensorView ticket = call.input(0);
    const ConstTensorView sketches = call.input(1);
    if (!ticket.shape.empty()) throw UsageError("a ticket is a scalar");
    if (const auto check = self.check()) {
      check->report(self.model, *static_cast<const std::int64_t*>(ticket.data), self.manifest,
                    {static_cast<const float*>(sketches.data), element_count(sketches.shape)});
    }
  });
}

}  // namespace roundel::tensorflow
