#include "recommender/run/backend.h"

#include <algorithm>
#include <array>
#include <vector>

#include <fmt/core.h>

#include "core/threads.h"
#include "recommender/cpu/cpu_model.h"
#include "recommender/cuda/gpu_model.h"
#include "recommender/run/job.h"

namespace roundel::recommender {

Backend::Backend(const Runtime& runtime, bool wants_cpu) : group_(runtime.world()) {
  std::string obstacle = wants_cpu ? "--cpu asks for it" : "";
  try {
    if (!wants_cpu) device_ = std::make_unique<gpu::Device>(runtime.placement().local_rank);
  } catch (const Error& error) {
    obstacle = error.what();
  }
  const std::vector<std::string> obstacles = gather_text(group_, obstacle);
  const auto first = std::ranges::find_if_not(obstacles, &std::string::empty);
  if (first != obstacles.end()) {
    device_.reset();
    description_ = std::ranges::count(obstacles, *first) == std::ssize(obstacles)
                       ? fmt::format("Using the CPU: {}", *first)
                       : fmt::format("Using the CPU on all ranks, because of rank {}: {}",
                                     first - obstacles.begin(), *first);
    return;
  }
  const std::vector<std::string> names = gather_text(group_, device_->name());
  for (std::size_t rank = 0; rank < names.size(); ++rank) {
    description_ += fmt::format("{}Rank {} uses {}", rank > 0 ? "\n" : "", rank, names[rank]);
  }
}

Backend::~Backend() = default;

Precision Backend::mixed_precision(Console& console) const {
  std::array able{static_cast<int>(device_ ? device_->has_bfloat16() : has_bfloat16())};
  // GPUs send each other what they multiply, so they must agree on its type.
  if (device_) group_.allreduce({view(able)}, {.name = "bfloat16", .op = ReduceOp::kMin});
  if (able[0] == 1) return Precision::kBfloat16;
  console.note(
      fmt::format("--amp has no effect: {} has no bf16 instructions, so training is in float32",
                  device_ ? "a GPU" : "this CPU"));
  return Precision::kFloat32;
}

std::unique_ptr<Model> Backend::make_model(const Architecture& architecture,
                                           const embedding::Plan& plan,
                                           const Model::Options& options, Trace& trace) const {
  std::unique_ptr<Model> model;
  agree(group_, [&] {
    try {
      if (device_) {
        model =
            std::make_unique<gpu::GpuModel>(*device_, group_, architecture, plan, options, trace);
      } else {
        model = std::make_unique<CpuModel>(group_, architecture, plan, options, trace);
      }
    } catch (const ThreadStartError& error) {
      throw Error(fmt::format("{}. This rank would have {} threads; lower --intra_op_parallelism",
                              error.what(), options.threads));
    }
  });
  return model;
}

}  // namespace roundel::recommender
