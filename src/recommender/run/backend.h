#pragma once

#include <memory>
#include <string>

#include "recommender/model/model.h"
#include "recommender/run/console.h"
#include "recommender/run/trace.h"
#include "roundel/runtime.h"

namespace roundel::recommender {

namespace gpu {
class Device;
}

/// Where a job's ranks compute: each on a GPU, or all on CPUs.
class Backend {
 public:
  /// Takes GPUs if every rank can use one. Collective.
  Backend(const Runtime& runtime, bool wants_cpu);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend();

  /// Null on CPUs.
  [[nodiscard]] gpu::Device* device() const { return device_.get(); }
  /// A line for each rank with its GPU, or one with the reason why there are none.
  [[nodiscard]] const std::string& description() const { return description_; }
  /// For --amp. Collective.
  [[nodiscard]] Precision mixed_precision(Console& console) const;

  /// It must not outlive this. Collective.
  [[nodiscard]] std::unique_ptr<Model> make_model(const Architecture& architecture,
                                                  const embedding::Plan& plan,
                                                  const Model::Options& options,
                                                  Trace& trace) const;

 private:
  Group group_;
  std::unique_ptr<gpu::Device> device_;
  std::string description_;
};

}  // namespace roundel::recommender
