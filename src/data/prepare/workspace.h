#pragma once

// A preparation works in a hidden directory within its output directory, and moves the results
// into place at the end, the spec last. So a directory with a spec is whole. A run that is
// interrupted leaves the hidden directory, and the same command takes up the work found there.

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "data/feature_spec.h"
#include "data/preparation.h"
#include "data/prepare/job.h"

namespace roundel::data {

inline constexpr std::string_view kSpecFile = "feature_spec.yaml";

/// What decides a preparation's result. Work left by another recipe is discarded.
struct Recipe {
  std::string command;
  /// Every option that matters, in any form.
  std::string options;
  std::vector<std::filesystem::path> inputs;
  std::string spec_file{kSpecFile};
};

struct Prepared {
  FeatureSpec spec;
  /// Top-level YAML entries for preparation.yaml.
  std::string details{};
};

/// Threads may share it.
class Workspace {
 public:
  using Notes = std::vector<std::string>;

  Workspace(const Job& job, std::filesystem::path root);

  [[nodiscard]] const Job& job() const { return job_; }
  /// Where to write what becomes `path` in the output directory. Creates its parents.
  [[nodiscard]] std::filesystem::path staged(const std::filesystem::path& path) const;
  /// Where to write a file that is not kept.
  [[nodiscard]] std::filesystem::path scratch(std::string_view name) const;

  /// Runs a step, unless an earlier run finished it, and returns its notes either way. The step
  /// must sync what it writes, and cope with what an unfinished attempt left.
  Notes once(std::string_view name, const std::function<Notes()>& step) const;

  /// Copies and checks those of other data or of a model, which may lie in the output directory.
  void stage_vocabularies(const Preparation& preparation) const;

 private:
  const Job& job_;
  std::filesystem::path root_;
};

/// Runs `body`, then publishes what it staged in place of any data set that was prepared there
/// before. Files of any other origin are never replaced. Bad input leaves no trace.
void prepare(const Job& job, const Recipe& recipe,
             const std::function<Prepared(const Workspace&)>& body);

}  // namespace roundel::data
