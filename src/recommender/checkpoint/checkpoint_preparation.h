#pragma once

// Which preparation a run's model goes by, and the copy of it in each save. Rank 0 alone uses this:
// the other ranks' data is compared with its data.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "data/feature_spec.h"
#include "recommender/checkpoint/checkpoint_files.h"

namespace roundel::recommender {

/// The files of a preparation as they were when the run began.
class KeptPreparation {
 public:
  KeptPreparation() = default;
  /// Opens and verifies the files.
  explicit KeptPreparation(const data::Preparation& preparation);
  /// `files` are open and verified already.
  KeptPreparation(const data::Preparation& preparation, std::vector<CheckedReader> files);

  /// What the next save has to write.
  [[nodiscard]] double unsaved_bytes() const;
  /// Puts the files in `folder`: as hard links to those in `last_save` that this wrote and nobody
  /// has touched, and otherwise as copies.
  std::vector<FileRecord> write(const std::filesystem::path& folder,
                                const std::filesystem::path& last_save);

 private:
  struct File {
    CheckedReader source;
    FileRecord record;
    std::optional<std::filesystem::file_time_type> written{};
  };

  std::vector<File> files_;
};

/// The data that a run reads.
struct RunData {
  const data::FeatureSpec& spec;
  /// Where its preparation would lie. Nothing for synthetic data.
  std::optional<std::filesystem::path> directory;
  /// As the user named the checkpoint that is restored.
  std::string model;
  bool is_saved = false;
};

/// Refuses data that means something else than the data of `restored`, which may be null. Records
/// the inputs in `manifest`, and returns what the run's saves are to hold.
KeptPreparation settle_inputs(const RunData& run, CheckpointFiles* restored, Manifest& manifest,
                              const std::function<void(const std::string&)>& note);

}  // namespace roundel::recommender
