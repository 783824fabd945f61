#include "state/state_store.h"

#include <algorithm>
#include <cstdio>
#include <exception>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "core/ranks.h"
#include "core/settings.h"
#include "roundel/errors.h"

namespace roundel::state {
namespace {

void say(const std::string& line) {
  std::fputs(fmt::format("roundel: {}\n", line).c_str(), stderr);
}

std::uint64_t restarts(const Environment& environment) {
  const auto count = environment.get(kRestartsVariable);
  return count ? parse_number<std::uint64_t>(*count, 0, UINT32_MAX) : 0;
}

}  // namespace

bool StateStore::is_wanted(const Environment& environment) {
  return environment.get(kJobVariable) || environment.get(kStateFolderVariable);
}

StateStore::StateStore(const Environment& environment, bool leads)
    : restarts_(restarts(environment)), run_(restarts_) {
  const auto job = environment.get(kJobVariable);
  if (job && JobFolder(job->value).exists()) job_folder_.emplace(job->value);

  if (const auto given = environment.get(kStateFolderVariable)) {
    const std::filesystem::path shared = std::filesystem::absolute(given->value);
    if (job && !sees_claim(shared, job->value)) {
      throw UsageError(
          fmt::format("host {} does not see the launcher's '{}'; --state-dir needs a folder that "
                      "all hosts share",
                      own_host_name(), shared.string()));
    }
    if (!leads) return;
    if (!job) claim_ = claim_state_folder(shared, "");
    is_state_folder_ = true;
    folder_ = shared;
    run_ = newest_commit(folder_).run + 1;
  } else if (job_folder_) {
    folder_ = job_folder_->path();
  }
  if (!folder_.empty()) remove_unfinished(folder_);
}

StateStore::~StateStore() {
  if (fork_.in_forked_child()) std::ignore = writer_.release();  // Its thread is the parent's.
}

StateStore::Search StateStore::search(std::uint64_t state) const {
  Search search;
  if (folder_.empty()) return search;
  for (const CommitName& name : list_commits(folder_)) {
    if (name.state != state) continue;
    search.last_number = std::max(search.last_number, name.id.number);
    // One of this run comes from an earlier program of the job's command.
    if (search.id != CommitId{} || name.id.run >= run_) continue;
    const std::filesystem::path file = folder_ / name.text();
    if (auto contents = read_commit(file)) {
      search.id = name.id;
      search.contents = std::move(*contents);
    } else {
      search.found_damage = true;
      say(fmt::format("passing over '{}', which is damaged", file.string()));
    }
  }
  return search;
}

void StateStore::submit(std::shared_ptr<const Commit> commit) {
  if (fork_.in_forked_child()) return;
  if (!writer_) {
    writer_ = std::make_unique<CommitWriter>([this](const Commit& each) { return store(each); });
  }
  writer_->submit(std::move(commit));
}

std::optional<bool> StateStore::flush(std::chrono::milliseconds patience) {
  return writer_ && !fork_.in_forked_child() ? writer_->flush(patience) : false;
}

bool StateStore::is_asked_to_resize() const {
  return job_folder_ && job_folder_->has(Mark::kResize, restarts_);
}

void StateStore::tell_launcher(Mark mark, const Environment& environment) {
  const auto job = environment.get(kJobVariable);
  if (!job) return;
  if (const JobFolder folder(job->value); folder.exists()) folder.set(mark, restarts(environment));
}

bool StateStore::store(const Commit& commit) {
  try {
    // A job folder is of no use once its host has gone down, so it need not reach the disk.
    write_commit(folder_, commit.name, commit.parts, is_state_folder_);
  } catch (const std::exception& error) {
    if (!std::exchange(is_failing_, true)) {
      say(
          fmt::format("{}. Training goes on, but a restart would go back to the last commit that "
                      "was stored; make room, or choose another folder with {}",
                      error.what(), is_state_folder_ ? "--state-dir" : "TMPDIR or --state-dir"));
    }
    return false;
  }
  if (std::exchange(is_failing_, false)) {
    say(fmt::format("commits are being stored in '{}' again", folder_.string()));
  }
  return true;
}

}  // namespace roundel::state
