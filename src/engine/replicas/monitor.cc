#include "engine/replicas/monitor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <utility>

#include <fmt/core.h>

#include "core/hash.h"
#include "roundel/errors.h"
#include "transport/encoding.h"

namespace roundel::replicas {
namespace {

// Steps from one routine report to the next. They are primes, so that models which share a number
// and take turns are each reached.
constexpr std::array kPeriods{47, 23, 13, 11, 7, 5, 3, 1};
// The backward passes for which a difference must last.
constexpr int kPatience = 16;
// So many clean comparisons end a suspicion. One may have been of another model of that number.
constexpr int kCleanToAcquit = 8;
// A rank whose check is switched off leaves every step incomplete.
constexpr std::size_t kMostIncomplete = 64;
constexpr std::int64_t kStepsBetweenJoins = std::int64_t{1} << 32;

// A ticket is a step, and these.
constexpr std::int64_t kInFull = 1;
constexpr std::int64_t kFollowsBroadcast = 2;
constexpr int kTicketFlags = 2;

// No announcement starts with it, because no signature is empty.
constexpr char kMark = 0;

bool is_routine(std::int64_t step, int passes) {
  const int longest = std::max(kPeriods.front() / passes, 1);
  const int period = *std::ranges::lower_bound(kPeriods, longest, std::greater());
  // Most mistakes show at once, and a run may be short.
  const bool is_early = step < period && std::has_single_bit(static_cast<std::uint64_t>(step));
  return is_early || step % kStepsBetweenJoins % period == 0;
}

std::string_view bytes_of(std::span<const float> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

[[noreturn]] void throw_drift(std::string_view drift) {
  throw MismatchError(fmt::format(
      "the replicas differ: {}. Likely causes: the weights or the optimizer's state were not "
      "broadcast at the start or after join(); the ranks have different learning rates, or one "
      "skipped a step; gradients were clipped or weights changed by values that only one rank has. "
      "If they are meant to differ, as in local SGD, set ROUNDEL_CHECK_REPLICAS=0 before init()",
      drift));
}

}  // namespace

std::optional<std::int64_t> Monitor::count_step(std::uint64_t model, int passes) {
  const std::scoped_lock lock(mutex_);
  Model& state = models_[model];
  const std::int64_t step = std::max(state.next_step, first_step_);
  state.next_step = step + 1;
  state.passes = std::max(passes, 1);
  const std::uint64_t broadcasts = broadcasts_;
  const bool follows_broadcast = std::exchange(state.broadcasts, broadcasts) != broadcasts;
  if (state.verdict && state.verdict->step <= step) {
    const std::string drift = std::move(state.verdict->drift);
    state.verdict.reset();
    throw_drift(drift);
  }
  if (!state.suspicion && !is_routine(step, state.passes)) return std::nullopt;
  return (step << kTicketFlags) | (state.suspicion ? kInFull : 0) |
         (follows_broadcast ? kFollowsBroadcast : 0);
}

void Monitor::report(std::uint64_t model, std::int64_t ticket, std::string_view manifest,
                     std::span<const float> sketches) {
  const bool in_full = (ticket & kInFull) != 0;
  if (in_full && Manifest(manifest).blocks * kSketchValues != sketches.size()) {
    throw UsageError(fmt::format("{} values of sketches do not fit the manifest", sketches.size()));
  }
  const std::uint64_t digest = hash(bytes_of(sketches));
  const std::scoped_lock lock(mutex_);
  const Model& state = models_[model];
  put_number(outbox_, model);
  put_number(outbox_, ticket);
  put_number(outbox_, state.next_step);
  put_number(outbox_, state.passes);
  put_number(outbox_, digest);
  put_text(outbox_, in_full ? manifest : "");
  put_text(outbox_, in_full ? bytes_of(sketches) : "");
  has_reports_ = true;
}

void Monitor::conclude() {
  const std::scoped_lock lock(mutex_);
  std::optional<Verdict> found;
  for (auto& [number, model] : models_) {
    model.incomplete.erase(kLastTicket);
    if (model.verdict) found = std::exchange(model.verdict, std::nullopt);
  }
  if (found) throw_drift(found->drift);
}

std::map<std::uint64_t, std::int64_t> Monitor::steps() {
  const std::scoped_lock lock(mutex_);
  std::map<std::uint64_t, std::int64_t> steps;
  for (const auto& [number, model] : models_) {
    if (model.next_step > first_step_) steps[number] = model.next_step - first_step_;
  }
  return steps;
}

void Monitor::send(std::string& message) {
  if (!has_reports_) return;
  const std::scoped_lock lock(mutex_);
  std::string front(1, kMark);
  put_text(front, std::exchange(outbox_, {}));
  message.insert(0, front);
  has_reports_ = false;
}

void Monitor::receive(std::span<std::string> messages, std::span<const int> ranks,
                      const Matcher& matcher) {
  const auto is_complete = [&](const Reports& reports) {
    for (std::size_t member = 0; member < ranks.size(); ++member) {
      if (!matcher.has_joined(member) && !reports.contains(ranks[member])) return false;
    }
    return true;
  };
  for (std::size_t member = 0; member < messages.size(); ++member) {
    if (!messages[member].starts_with(kMark)) continue;
    const std::scoped_lock lock(mutex_);
    Reader message(std::string_view(messages[member]).substr(1));
    for (Reader fields(message.text()); !fields.rest().empty();) {
      Model& model = models_[fields.number<std::uint64_t>()];
      const auto ticket = fields.number<std::int64_t>();
      Report report{.next_step = fields.number<std::int64_t>(),
                    .passes = fields.number<int>(),
                    .follows_broadcast = (ticket & kFollowsBroadcast) != 0,
                    .hash = fields.number<std::uint64_t>(),
                    .manifest = std::string(fields.text())};
      const std::string_view sketches = fields.text();
      report.sketches.resize(sketches.size() / sizeof(float));
      std::ranges::copy(sketches, reinterpret_cast<char*>(report.sketches.data()));

      const bool is_last = ticket == kLastTicket;
      const std::int64_t step = ticket >> kTicketFlags;
      if (!is_last && step < model.checked_before) continue;
      const auto entry = model.incomplete.try_emplace(step).first;
      entry->second[ranks[member]] = std::move(report);
      if (is_complete(entry->second)) {
        check_reports(model, entry->second, is_last);
        model.incomplete.erase(entry);
      } else if (model.incomplete.size() > kMostIncomplete) {
        model.incomplete.erase(model.incomplete.lower_bound(0));
      }
    }
    messages[member].erase(0, messages[member].size() - message.rest().size());
  }
}

void Monitor::follow(std::span<const Match> matches) {
  for (const Match& match : matches) {
    const Announcement& announcement = match.first_present();
    if (announcement.collective() == Collective::kBroadcast) ++broadcasts_;
    if (announcement.is_join()) {
      const std::scoped_lock lock(mutex_);
      first_step_ += kStepsBetweenJoins;
    }
  }
}

Comparison::Finding Monitor::compare(Model& model, const Reports& reports) {
  const Report& first = reports.begin()->second;
  std::vector<Replica> replicas;
  for (const auto& [rank, report] : reports) {
    // Ranks may differ in which variables are frozen just now.
    if (report.sketches.size() != first.sketches.size()) return {};
    replicas.push_back({.rank = rank, .sketches = report.sketches});
  }
  Comparison::Finding finding =
      model.comparison.compare(Manifest(first.manifest), replicas, rounds_differently_);
  rounds_differently_ |= finding.rounding;
  return finding;
}

void Monitor::check_reports(Model& model, const Reports& reports, bool is_last) {
  if (reports.size() < 2) return;
  const Report& first = reports.begin()->second;
  bool in_full = true;
  bool identical = true;
  std::int64_t next_step = 0;
  for (const auto& [rank, report] : reports) {
    in_full &= !report.manifest.empty();
    identical &= report.hash == first.hash;
    next_step = std::max(next_step, report.next_step);
  }
  if (!in_full) {
    if (identical) model.comparison.note_identical();
    if (!identical && !model.suspicion) model.suspicion.emplace();
    return;
  }

  Comparison::Finding finding = compare(model, reports);
  Suspicion suspicion = model.suspicion.value_or(Suspicion());
  const bool lasted = ++suspicion.age >= std::max(kPatience / first.passes, 2);
  bool is_over = is_last;
  if (finding.drift) {
    suspicion.drift_seen = true;
    suspicion.clean_in_a_row = 0;
    is_over |= lasted;
    if (is_over) {
      // No rank can have begun that step: it follows an operation that this round precedes.
      model.verdict = {.step = next_step, .drift = std::move(*finding.drift)};
      model.checked_before = next_step;
    }
  } else {
    is_over |= first.follows_broadcast || (!identical && !suspicion.drift_seen) ||
               ++suspicion.clean_in_a_row >= kCleanToAcquit;
  }
  if (is_over) {
    model.suspicion.reset();
  } else if (model.suspicion) {
    model.suspicion = suspicion;
  }
}

}  // namespace roundel::replicas
