#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/arguments.h"
#include "cli/data/table_flags.h"
#include "recommender/scoring/options.h"

namespace roundel::cli {

/// The command line of `roundel predict`. For images and text, the Python package has the same one.
class PredictFlags {
 public:
  PredictFlags();

  /// Returns false if it has printed the help. Throws UsageError.
  [[nodiscard]] bool parse(std::span<const std::string> arguments);

  [[nodiscard]] recommender::ScoringOptions options() const;
  [[nodiscard]] std::vector<std::string> notes() const;
  /// Throws UsageError for a flag that only a model of images or text takes.
  void refuse_keras_flags() const;

  /// The flags for `roundel run`. Empty if no ranks are asked for.
  [[nodiscard]] std::vector<std::string> launcher_flags() const;
  /// Throws UsageError if ranks are asked for, other than the `size` that a launcher has started.
  void refuse_other_ranks(int size) const;

 private:
  void add_rank_flags();

  std::string model_;
  std::string input_;
  std::string output_;
  std::optional<std::string> dataset_;
  std::int64_t batch_size_ = 2048;
  std::string decimal_ = "auto";
  std::vector<std::string> missing_;
  bool cpu_ = false;
  std::optional<std::int64_t> resident_gigabytes_;
  std::string offload_directory_ = ".";
  std::optional<std::string> for_keras_;

  std::optional<std::int64_t> ranks_;
  std::optional<std::string> hostfile_;
  std::optional<std::int64_t> hosts_;
  std::optional<std::int64_t> ranks_per_host_;
  bool distributed_ = false;
  bool use_horovod_ = false;
  std::optional<double> start_timeout_;

  FlagSet flags_;
  TableFlags table_;
};

}  // namespace roundel::cli
