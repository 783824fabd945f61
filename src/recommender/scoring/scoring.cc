#include "recommender/scoring/scoring.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "data/preparation.h"
#include "data/refuse.h"
#include "os/file.h"
#include "recommender/checkpoint/checkpoint.h"
#include "recommender/checkpoint/checkpoint_store.h"
#include "recommender/checkpoint/model_preparation.h"
#include "recommender/run/job.h"
#include "recommender/run/resources.h"
#include "recommender/scoring/scored_table.h"
#include "recommender/scoring/scorer.h"
#include "recommender/scoring/unknown_values.h"

namespace roundel::recommender {
namespace {

namespace fs = std::filesystem;
using data::excerpt;
using data::Preparation;
using data::refuse;

/// Offsets of ids are 32-bit.
constexpr std::size_t kMaxBatch = std::size_t{1} << 24;
constexpr std::chrono::seconds kProgressEvery{10};

Preparation preparation_of(const Checkpoint& checkpoint, const ScoringOptions& options) {
  std::optional<Preparation> preparation = preparation_for(
      checkpoint.manifest().architecture, checkpoint.preparation(), options.dataset);
  if (preparation) return *std::move(preparation);
  refuse(
      "the checkpoint in {} has no vocabularies, as none of version 1 has; name the data from "
      "`roundel data csv` or `criteo` that it was trained on, with --dataset-path. A model that "
      "was trained on other data cannot read raw rows, and is scored with `--mode eval`",
      quote_path(options.model));
}

std::vector<fs::path> files_of(const Checkpoint& checkpoint, const Preparation& preparation) {
  std::vector<fs::path> files;
  for (const auto& name : files_of_save(checkpoint.folder())) {
    files.push_back(checkpoint.folder() / name);
  }
  for (const auto& name : preparation.files()) files.push_back(preparation.directory / name);
  return files;
}

std::string counted(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

void require_recommender(const fs::path& model) {
  if (!is_present(model)) refuse("{} does not exist", quote_path(model));
  if (is_checkpoint(model) || is_present(model / "dense")) return;
  refuse(
      "{} holds no checkpoint of `roundel dlrm` or `roundel dcnv2`. A model of images or text "
      "needs the Python package: `python -m roundel predict`",
      quote_path(model));
}

void score_table(const Runtime& runtime, const ScoringOptions& options, Console& console) {
  const Group& group = runtime.world();
  const auto ranks = static_cast<std::size_t>(group.size());
  const std::size_t batch = std::min(options.batch_size * ranks, kMaxBatch);
  const std::size_t threads = threads_available(group);
  Checkpoint checkpoint(group, options.model);

  std::unique_ptr<ScoredTable> table;
  const auto on_root = [&](const auto& body) {
    agree(group, [&] {
      if (group.rank() == 0) body();
    });
  };
  const auto say = [&](std::string_view line) {
    table->writes_to_standard_output() ? console.note(line) : console.print(line);
  };
  on_root([&] {
    const Preparation preparation = preparation_of(checkpoint, options);
    if (!checkpoint.preparation()) console.note(kUncheckedIds);
    table = std::make_unique<ScoredTable>(preparation, options, files_of(checkpoint, preparation),
                                          threads, batch);
    say(table->input().layout().describe());
    say(fmt::format("A score is the probability that {} is {}",
                    excerpt(preparation.columns[preparation.label_column()].name),
                    excerpt(preparation.classes[1])));
  });
  const Backend backend(runtime, options.cpu);
  if (table) say(backend.description());
  Scorer scorer(group, backend, checkpoint, options, threads, batch);

  const Clock::time_point start = Clock::now();
  Clock::time_point last_progress = start;
  EncodedRows rows;
  std::span<const float> scores;
  do {
    on_root([&] {
      table->write(scores);
      if (Clock::now() - last_progress > kProgressEvery) {
        say(fmt::format("{} so far", counted(table->tally().rows, "row")));
        last_progress = Clock::now();
      }
      table->read(rows);
    });
    scores = scorer.score(rows);
  } while (!scores.empty());

  on_root([&] {
    table->commit();
    const double seconds = seconds_since(start);
    const RowTally& tally = table->tally();
    for (const std::string& line : count_unknown_values(table->input(), tally)) say(line);
    for (const std::string& line : doubts_about_columns(table->input(), tally)) console.note(line);
    if (tally.padding > 0) say(fmt::format("Left out {}", counted(tally.padding, "blank row")));
    say(fmt::format("Scored {} on {} in {:.2f} s ({:.0f} a second): {}", counted(tally.rows, "row"),
                    counted(ranks, "rank"), seconds, static_cast<double>(tally.rows) / seconds,
                    quote_path(options.output)));
  });
}

}  // namespace roundel::recommender
