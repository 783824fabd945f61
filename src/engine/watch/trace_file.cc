#include "engine/watch/trace_file.h"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <iterator>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/process.h"
#include "core/ranks.h"
#include "roundel/errors.h"

namespace roundel::watch {
namespace {

constexpr std::size_t kMostQueuedBytes = std::size_t{64} << 20;
/// Batches that are queued together share a write, up to about this size. A write that fails is
/// lost whole.
constexpr std::size_t kWriteBytes = std::size_t{256} << 10;
/// Further names of a rank, as when they hold a step's number, share the row of their collective.
constexpr std::size_t kMostLabels = 1024;

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string phase_of(const Event& event) {
  std::string phase(event.adasum ? "adasum" : to_string(event.collective));
  for (char& letter : phase) letter = static_cast<char>(std::toupper(letter));
  return phase;
}

/// Exactly, so that a span which ends where the next begins never overlaps it by a rounding.
std::string microseconds(std::int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

}  // namespace

TraceFile::TraceFile(const Config& config, std::string path, bool mark_cycles)
    : config_(config),
      path_(std::move(path)),
      mark_cycles_(mark_cycles),
      start_(
          std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count()) {
  if (path_.find('\0') != std::string::npos) {
    throw UsageError(fmt::format("the timeline's name {} holds a zero byte", quote(path_)));
  }
  try {
    file_.emplace(path_,
                  fmt::format(R"({{"name":"process_name","ph":"M","pid":0,)"
                              R"("args":{{"name":{},"start_time_since_epoch_in_micros":{}}}}})",
                              json_string(name_rank(config, 0)), start_ / 1000));
  } catch (const std::system_error& error) {
    throw UsageError(
        fmt::format("cannot write the timeline {}: {}", quote(path_), error.code().message()));
  }
  writer_ = start_background_thread("roundel-trace", [this] { run(); });
}

TraceFile::~TraceFile() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  writer_.join();
}

bool TraceFile::add(int rank, std::string_view events) {
  const std::scoped_lock lock(mutex_);
  if (queued_bytes_ > kMostQueuedBytes) return false;
  queued_bytes_ += events.size();
  queue_.push_back({.rank = rank, .events = std::string(events)});
  changed_.notify_one();
  return true;
}

void TraceFile::after_writing(std::function<void()> then) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back({.then = std::move(then)});
  changed_.notify_one();
}

void TraceFile::run() {
  for (;;) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const Batch batch = std::move(queue_.front());
    queue_.pop_front();
    queued_bytes_ -= batch.events.size();
    const bool is_last = queue_.empty();
    lock.unlock();
    for (Reader reader(batch.events); file_ && !reader.rest().empty();) {
      format(batch.rank, read_event(reader));
    }
    if (is_last || batch.then || text_.size() >= kWriteBytes) write();
    if (batch.then) batch.then();
  }
}

void TraceFile::write() {
  if (!file_ || text_.empty()) return;
  try {
    file_->append(std::exchange(text_, {}));
  } catch (const std::system_error& error) {
    file_.reset();
    Log(config_).write(LogLevel::kError, fmt::format("the timeline {} ends here: {}", quote(path_),
                                                     error.code().message()));
  }
}

int TraceFile::thread_for(int rank, const Event& event) {
  const auto out = std::back_inserter(text_);
  const auto [place, is_new] = rows_.try_emplace(rank);
  Rows& rows = place->second;
  if (is_new) {
    if (rank != 0) {
      fmt::format_to(out,
                     ",\n"
                     R"({{"name":"process_name","ph":"M","pid":{},"args":{{"name":{}}}}})",
                     rank, json_string(name_rank(config_, rank)));
    }
    fmt::format_to(
        out,
        ",\n"
        R"({{"name":"process_sort_index","ph":"M","pid":{0},"args":{{"sort_index":{0}}}}})",
        rank);
  }
  auto row = rows.by_label.find(event.name);
  if (row == rows.by_label.end()) {
    const bool shared = event.name.empty() || rows.by_label.size() >= kMostLabels;
    row = rows.by_label.try_emplace(std::string(shared ? to_string(event.collective) : event.name))
              .first;
  }
  std::vector<Lane>& lanes = row->second;
  auto lane = std::ranges::find_if(
      lanes, [&](const Lane& each) { return each.busy_until <= event.submitted; });
  if (lane == lanes.end()) {
    lane = lanes.insert(lane, {++rows.threads, 0});
    fmt::format_to(out,
                   ",\n"
                   R"({{"name":"thread_name","ph":"M","pid":{},"tid":{},"args":{{"name":{}}}}})",
                   rank, lane->thread, json_string(row->first));
  }
  lane->busy_until = event.ended;
  return lane->thread;
}

void TraceFile::format(int rank, const Event& event) {
  if (event.ended < start_) return;
  const int thread = thread_for(rank, event);
  const auto out = std::back_inserter(text_);
  const std::string phase = phase_of(event);
  const std::int64_t submitted = std::max<std::int64_t>(event.submitted - start_, 0);
  const std::int64_t agreed = std::max<std::int64_t>(event.agreed - start_, 0);
  const auto span = [&](std::string_view prefix, std::int64_t from, std::int64_t to) {
    fmt::format_to(out,
                   ",\n"
                   R"({{"name":"{}{}","ph":"X","pid":{},"tid":{},"ts":{},"dur":{})",
                   prefix, phase, rank, thread, microseconds(from), microseconds(to - from));
  };
  span("NEGOTIATE_", submitted, agreed);
  text_ += '}';
  span("", agreed, event.ended - start_);
  fmt::format_to(out, R"(,"args":{{"name":{},"process_set":{},"tensors":{},"bytes":{})",
                 json_string(event.name), event.set, event.tensors, event.bytes);
  if (event.tensors > 0) {
    fmt::format_to(out, R"(,"dtype":"{}","shape":"{}")", to_string(event.dtype), event.shape);
  }
  if (!event.error.empty()) fmt::format_to(out, R"(,"error":{})", json_string(event.error));
  text_ += "}}";
  if (mark_cycles_ && rank == 0 && std::exchange(last_cycle_, agreed) != agreed) {
    fmt::format_to(out,
                   ",\n"
                   R"({{"name":"CYCLE_START","ph":"i","s":"g","pid":0,"ts":{}}})",
                   microseconds(agreed));
  }
}

}  // namespace roundel::watch
