#include "launch/elastic/keeper.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <fstream>
#include <iostream>
#include <sstream>
#include <thread>
#include <tuple>

#include <fmt/core.h>

#include "launch/process.h"
#include "os/background_writer.h"
#include "os/file.h"
#include "roundel/errors.h"
#include "state/folders.h"

namespace roundel::launch::elastic {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 3> kRoles{"keep", "send", "receive"};
constexpr std::string_view kAnswer = "roundel-keeper";
constexpr std::string_view kFile = "roundel-commit";
constexpr std::chrono::seconds kWaitForSuccessor{30};

/// Each keeper of a folder holds a shared lock on it.
FileDescriptor hold(const state::JobFolder& folder) {
  folder.create();
  FileDescriptor held(open(folder.path().c_str(), O_RDONLY | O_CLOEXEC));
  flock(held.get(), LOCK_SH);
  return held;
}

void keep(const state::JobFolder& folder) {
  // What ends the launcher, or all of a scheduler's job, must leave this process to clean up.
  prctl(PR_SET_PDEATHSIG, 0);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGPIPE}) {
    std::signal(signal, SIG_IGN);
  }
  FileDescriptor held = hold(folder);
  for (std::string line; std::getline(std::cin, line);) {
    if (line + '\n' == kFarewell) return folder.remove();
    Question asked;
    std::istringstream(line) >> asked.serial >> asked.run >> asked.wants_resize;
    if (!folder.exists()) held = hold(folder);
    folder.set(state::Mark::kResize, asked.run, asked.wants_resize);
    const Answer answer{
        .serial = asked.serial,
        .newest = state::newest_commit(folder.path()),
        .handed_over = folder.has(state::Mark::kHandedOver, asked.run),
        .refused = folder.has(state::Mark::kRefused, asked.run),
    };
    std::ignore = write_all(STDOUT_FILENO, answer.line());
  }
  std::this_thread::sleep_for(kWaitForSuccessor);
  if (flock(held.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) folder.remove();
}

void copy_bytes(std::istream& from, std::uint64_t size, const auto& write) {
  std::string piece(std::size_t{1} << 20U, '\0');
  while (size > 0 && from) {
    from.read(piece.data(),
              static_cast<std::streamsize>(std::min<std::uint64_t>(size, piece.size())));
    write(std::string_view(piece.data(), from.gcount()));
    size -= from.gcount();
  }
  if (size > 0) throw Error("a commit ended too soon");
}

/// The newest of each state.
void send(const state::JobFolder& folder) {
  std::vector<std::uint64_t> sent;
  for (const state::CommitName& name : state::list_commits(folder.path())) {
    if (std::ranges::count(sent, name.state) > 0) continue;
    sent.push_back(name.state);
    const fs::path path = folder.path() / name.text();
    const std::uint64_t size = fs::file_size(path);
    std::cout << fmt::format("\n{} {} {}\n", kFile, name.text(), size);
    std::ifstream file(path, std::ios::binary);
    copy_bytes(file, size, [](std::string_view bytes) {
      if (!(std::cout << bytes).flush()) throw_system_error("write a commit");
    });
  }
}

void receive(const state::JobFolder& folder) {
  for (std::string line; std::getline(std::cin, line);) {
    std::string tag;
    std::string name;
    std::uint64_t size = 0;
    std::istringstream(line) >> tag >> name >> size;
    if (tag != kFile || !state::CommitName::parse(name)) continue;
    const fs::path path = folder.path() / name;
    AtomicFile file(path,
                    {.draft = state::unfinished(path), .permissions = 0600, .durable = false});
    copy_bytes(std::cin, size, [&](std::string_view bytes) { file.write(bytes); });
    file.commit();
  }
}

}  // namespace

std::string Question::line() const {
  return fmt::format("{} {} {:d}\n", serial, run, wants_resize);
}

std::string Answer::line() const {
  return fmt::format("\n{} {} {} {} {:d} {:d}\n", kAnswer, serial, newest.run, newest.number,
                     handed_over, refused);
}

std::optional<Answer> Answer::parse(std::string_view line) {
  std::istringstream words{std::string(line)};
  std::string tag;
  Answer answer;
  words >> tag >> answer.serial >> answer.newest.run >> answer.newest.number >>
      answer.handed_over >> answer.refused;
  return words && tag == kAnswer ? std::optional(answer) : std::nullopt;
}

Words keeper_command(KeeperRole role, const std::string& job) {
  return {this_executable(), "keep", std::string(kRoles.at(static_cast<std::size_t>(role))), job};
}

int run_keeper(std::span<const std::string> arguments) {
  const auto* role = arguments.size() == 2 ? std::ranges::find(kRoles, arguments[0]) : kRoles.end();
  if (role == kRoles.end()) {
    throw UsageError("this subcommand is for the launcher's own use; see `roundel run --help`");
  }
  const state::JobFolder folder(arguments[1]);
  const auto chosen = static_cast<KeeperRole>(role - kRoles.begin());
  if (chosen == KeeperRole::kKeep) {
    keep(folder);
  } else if (!folder.exists()) {
    throw Error(fmt::format("there is no '{}'", folder.path().string()));
  } else if (chosen == KeeperRole::kSend) {
    send(folder);
  } else {
    receive(folder);
  }
  return 0;
}

}  // namespace roundel::launch::elastic
