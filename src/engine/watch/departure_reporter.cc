#include "engine/watch/departure_reporter.h"

#include <fmt/core.h>

#include "core/log.h"
#include "core/ranks.h"

namespace roundel::watch {
namespace {

Report report_on_peer(const Departure& departure) {
  Report report{
      .kind = Report::Kind::kLostPeer, .peer = departure.culprit, .text = departure.reason};
  if (departure.cause == Departure::Cause::kEnded) report.kind = Report::Kind::kEndedPeer;
  if (departure.cause == Departure::Cause::kSilent) report.kind = Report::Kind::kSilentPeer;
  return report;
}

}  // namespace

void DepartureReporter::send(Report report) const {
  const auto launchers_number = [this](int rank) {
    return config_.members.empty() || rank < 0 ? rank : config_.members[rank];
  };
  report.rank = launchers_number(config_.placement.rank);
  report.peer = launchers_number(report.peer);
  send_report(config_.report_socket, report);
}

std::optional<Departure> DepartureReporter::recent_loss() {
  const std::scoped_lock lock(mutex_);
  if (loss_ && Clock::now() - lost_at_ > Report::kRecoveryTime) loss_.reset();
  return loss_;
}

void DepartureReporter::report_loss(Departure loss) {
  if (recent_loss()) return;
  // Only the watchdog's verdict makes a rank give up on MPI, and not a peer's word of one.
  if (loss.cause == Departure::Cause::kSilent) loss.cause = Departure::Cause::kFailed;
  send(report_on_peer(loss));
  const std::scoped_lock lock(mutex_);
  loss_ = std::move(loss);
  lost_at_ = Clock::now();
}

void DepartureReporter::report_leaver(Departure leaving) const {
  leaving.cause = Departure::Cause::kEnded;
  if (leaving.culprit != config_.placement.rank) send(report_on_peer(leaving));
}

void DepartureReporter::report_verdict(const Departure& verdict) const {
  Report report = report_on_peer(verdict);
  if (verdict.culprit == config_.placement.rank) report.kind = Report::Kind::kFailed;
  send(report);
}

void DepartureReporter::report_summary(const Report& summary) const {
  if (!config_.report_socket.empty()) return send(summary);
  Log(config_).write(LogLevel::kWarning,
                     fmt::format("{:.2f} s computing, {:.2f} s waiting, {:.2f} s transferring",
                                 summary.computing, summary.waiting, summary.transferring));
}

Departure DepartureReporter::report_failure(std::string_view cause) {
  send({.kind = Report::Kind::kFailed, .text = std::string(cause)});
  const int rank = config_.placement.rank;
  return recent_loss().value_or(
      Departure{.culprit = rank,
                .reason = fmt::format("rank {} on host {} failed: {}", rank,
                                      printable(own_host_name()), printable(cause))});
}

Departure DepartureReporter::departure() {
  const int rank = config_.placement.rank;
  return recent_loss().value_or(Departure::ended(rank, name_rank(config_, rank)));
}

}  // namespace roundel::watch
