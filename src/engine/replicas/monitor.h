#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/matcher.h"
#include "engine/replicas/comparison.h"
#include "roundel/replicas.h"

namespace roundel::replicas {

/// One process set's check of its replicas.
///
/// Reports go in front of the announcements of a round that takes place anyway. Every member hears
/// the same rounds, and so comes to the same verdict with no further message.
///
/// A routine report is a hash of the sketches. If the hashes differ, the model is *suspected*, and
/// each step reports the sketches themselves until they have cleared it or have differed for long
/// enough. That spares a script which broadcasts only after its first step.
class Monitor final : public ReplicaCheck {
 public:
  std::optional<std::int64_t> count_step(std::uint64_t model, int passes) override;
  void report(std::uint64_t model, std::int64_t ticket, std::string_view manifest,
              std::span<const float> sketches) override;
  void conclude() override;
  std::map<std::uint64_t, std::int64_t> steps() override;
  [[nodiscard]] std::uint64_t broadcasts() const override { return broadcasts_; }

  // For the thread that drives the engine.

  [[nodiscard]] bool has_reports() const { return has_reports_; }
  /// Puts the waiting reports in front of this rank's message for a round.
  void send(std::string& message);
  /// Takes the reports off the round's messages, before `matcher` gets them.
  void receive(std::span<std::string> messages, std::span<const int> ranks, const Matcher& matcher);
  /// Takes note of the broadcasts and joins among a round's matches.
  void follow(std::span<const Match> matches);

 private:
  struct Report {
    /// The sender's next step, when it reported.
    std::int64_t next_step = 0;
    int passes = 1;
    bool follows_broadcast = false;
    std::uint64_t hash = 0;
    /// Empty in a routine report.
    std::string manifest{};
    std::vector<float> sketches{};
  };
  /// By rank.
  using Reports = std::map<int, Report>;

  /// Counts comparisons.
  struct Suspicion {
    int age = 0;
    int clean_in_a_row = 0;
    bool drift_seen = false;
  };

  struct Verdict {
    std::int64_t step;
    std::string drift;
  };

  struct Model {
    // This rank's own.
    std::int64_t next_step = 0;
    int passes = 1;
    std::uint64_t broadcasts = 0;
    std::optional<Verdict> verdict{};
    // The same on every member.
    std::map<std::int64_t, Reports> incomplete{};
    std::int64_t checked_before = 0;
    std::optional<Suspicion> suspicion{};
    Comparison comparison{};
  };

  void check_reports(Model& model, const Reports& reports, bool is_last);
  Comparison::Finding compare(Model& model, const Reports& reports);

  std::atomic<bool> has_reports_ = false;
  std::atomic<std::uint64_t> broadcasts_ = 0;
  /// Guards all that follows.
  std::mutex mutex_;
  std::string outbox_;
  std::unordered_map<std::uint64_t, Model> models_;
  /// A rank that has joined misses steps, so all count from here after each join.
  std::int64_t first_step_ = 0;
  bool rounds_differently_ = false;
};

}  // namespace roundel::replicas
