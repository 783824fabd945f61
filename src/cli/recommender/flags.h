#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "recommender/run/run_log.h"
#include "recommender/run/settings.h"

namespace roundel::cli {

/// The command line of `roundel dlrm` or `roundel dcnv2`, which differ only in their defaults.
class TrainerFlags {
 public:
  explicit TrainerFlags(const std::string& network);

  /// Returns false if it has printed the help. Throws UsageError.
  [[nodiscard]] bool parse(std::span<const std::string> arguments);

  [[nodiscard]] const recommender::Settings& settings() const { return settings_; }
  [[nodiscard]] std::optional<std::int64_t> ranks() const { return ranks_; }
  /// Every flag, for the log.
  [[nodiscard]] std::vector<recommender::LogEntry> parameters() const;
  /// A line for each flag that was given and will have no effect.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  void add_run_flags();
  void add_data_flags();
  void add_model_flags();
  void add_machine_flags();
  void add_tensorflow_flags();

  recommender::Settings settings_;
  std::optional<std::int64_t> ranks_;
  struct {
    bool concat_embedding = false;
    bool use_mde_embeddings = true;
    bool xla = false;
    bool run_eagerly = false;
    bool tfdata_debug = false;
    std::int64_t loss_scale = 65536;
    std::optional<std::int64_t> inter_op_parallelism;
  } tensorflow_;
  FlagSet flags_;
};

}  // namespace roundel::cli
