#include "state/commit_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <charconv>
#include <functional>
#include <system_error>

#include <fmt/core.h>

#include "core/file_descriptor.h"
#include "os/file.h"
#include "roundel/errors.h"

namespace roundel::state {
namespace {

namespace fs = std::filesystem;

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "RNDLSTAT";
constexpr std::string_view kUnfinished = ".unfinished";
/// Small enough to be in cache still when the checksum has read it.
constexpr std::size_t kPieceBytes = std::size_t{256} << 10U;

template <typename Number>
std::string_view bytes_of(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::uint32_t extend(std::uint32_t checksum, std::string_view bytes) {
  if (bytes.empty()) return checksum;  // zlib takes a null pointer as the order to start again.
  return crc32_z(checksum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

/// Gathers small parts, of which a model has hundreds, into few writes.
class FileWriter {
 public:
  FileWriter(const fs::path& path, bool durable)
      : file_(path, {.draft = unfinished(path), .permissions = 0600, .durable = durable}) {}

  void add(std::string_view bytes) {
    while (!bytes.empty()) {
      const std::string_view piece = bytes.substr(0, kPieceBytes - gathered_.size());
      bytes.remove_prefix(piece.size());
      checksum_ = extend(checksum_, piece);
      if (piece.size() == kPieceBytes) {
        file_.write(piece);
      } else if (gathered_.append(piece).size() == kPieceBytes) {
        file_.write(gathered_);
        gathered_.clear();
      }
    }
  }

  void finish() {
    file_.write(gathered_.append(bytes_of(checksum_)));
    file_.commit();
  }

 private:
  AtomicFile file_;
  std::string gathered_;
  std::uint32_t checksum_ = 0;
};

class FileReader {
 public:
  explicit FileReader(const fs::path& path)
      : file_(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
    check(file_.is_open() && fstat(file_.get(), &status_) == 0);
    left_ = S_ISREG(status_.st_mode) ? status_.st_size : 0;
  }

  [[nodiscard]] uid_t owner() const { return status_.st_uid; }
  [[nodiscard]] std::uint64_t left() const { return left_; }
  [[nodiscard]] std::uint32_t checksum() const { return checksum_; }

  /// False if the file ends first.
  bool take(void* place, std::size_t size) {
    if (size > left_) return false;
    for (char* next = static_cast<char*>(place); size > 0;) {
      const ssize_t count = read(file_.get(), next, std::min(size, kPieceBytes));
      if (count < 0 && errno == EINTR) continue;
      check(count >= 0);
      if (count == 0) return false;
      checksum_ = extend(checksum_, std::string_view(next, count));
      next += count;
      size -= count;
      left_ -= count;
    }
    return true;
  }

 private:
  FileDescriptor file_;
  struct stat status_{};
  std::uint64_t left_ = 0;
  std::uint32_t checksum_ = 0;
};

/// Reads the rest of the file, whatever its layout.
bool ends_in_checksum(FileReader& reader) {
  std::uint32_t stored = 0;
  std::string piece(kPieceBytes, '\0');
  while (reader.left() > sizeof stored) {
    if (!reader.take(piece.data(), std::min(kPieceBytes, reader.left() - sizeof stored)))
      return false;
  }
  const std::uint32_t computed = reader.checksum();
  return reader.take(&stored, sizeof stored) && stored == computed;
}

std::optional<Contents> read_parts(FileReader& reader) {
  std::uint32_t count = 0;
  if (!reader.take(&count, sizeof count) || count > reader.left() / sizeof(std::uint64_t)) {
    return std::nullopt;
  }
  Contents contents{.bytes = {}, .sizes = std::vector<std::uint64_t>(count)};
  if (!reader.take(contents.sizes.data(), count * sizeof(std::uint64_t))) return std::nullopt;
  std::uint64_t total = 0;
  for (const std::uint64_t size : contents.sizes) {
    if (size > reader.left() - total) return std::nullopt;
    total += size;
  }
  contents.bytes.resize(total);
  if (!reader.take(contents.bytes.data(), total)) return std::nullopt;
  if (reader.left() != sizeof(std::uint32_t) || !ends_in_checksum(reader)) return std::nullopt;
  return contents;
}

void write_whole(const fs::path& file, std::span<const std::string_view> parts, bool durable) {
  FileWriter writer(file, durable);
  writer.add(kMagic);
  writer.add(bytes_of(kCommitFormat));
  writer.add(bytes_of(static_cast<std::uint32_t>(parts.size())));
  for (const std::string_view part : parts) writer.add(bytes_of(std::uint64_t{part.size()}));
  for (const std::string_view part : parts) writer.add(part);
  writer.finish();
}

/// The one that stays is for when the newest turns out to be damaged.
void remove_all_but_one_before(const fs::path& folder, const CommitName& name) {
  int older = 0;
  for (const CommitName& each : list_commits(folder)) {
    if (each.state != name.state || each.id >= name.id) continue;
    if (++older > 1) unlink((folder / each.text()).c_str());
  }
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  return names;
}

}  // namespace

std::string CommitName::text() const {
  return fmt::format("state{}.run{}.commit{}", state, id.run, id.number);
}

std::optional<CommitName> CommitName::parse(const std::string& text) {
  CommitName name;
  const char* next = text.data();
  const char* const end = next + text.size();
  for (std::uint64_t* number : {&name.state, &name.id.run, &name.id.number}) {
    next = std::find_if(next, end, [](char letter) { return letter >= '0' && letter <= '9'; });
    next = std::from_chars(next, end, *number).ptr;
  }
  return name.text() == text ? std::optional(name) : std::nullopt;
}

std::vector<CommitName> list_commits(const fs::path& folder) {
  std::vector<CommitName> commits;
  for (const std::string& text : names_in(folder)) {
    if (const auto name = CommitName::parse(text)) commits.push_back(*name);
  }
  std::ranges::sort(commits, std::greater(), &CommitName::id);
  return commits;
}

CommitId newest_commit(const fs::path& folder) {
  const std::vector<CommitName> commits = list_commits(folder);
  return commits.empty() ? CommitId{} : commits.front().id;
}

void write_commit(const fs::path& folder, const CommitName& name,
                  std::span<const std::string_view> parts, bool durable) {
  while (true) {
    try {
      write_whole(folder / name.text(), parts, durable);
      remove_all_but_one_before(folder, name);
      return;
    } catch (const FileError& error) {
      const bool is_full = error.cause().value() == ENOSPC || error.cause().value() == EDQUOT;
      const std::size_t before = list_commits(folder).size();
      if (is_full) remove_all_but_one_before(folder, name);
      if (list_commits(folder).size() < before) continue;
      throw Error(fmt::format("cannot store commit {} in '{}': {}", name.id.number, folder.string(),
                              error.cause().message()));
    }
  }
}

std::optional<Contents> read_commit(const fs::path& file) {
  try {
    FileReader reader(file);
    if (reader.owner() != geteuid()) {
      throw UsageError(
          fmt::format("'{}' belongs to another user, and loading it could run their code; if you "
                      "trust it, copy it to a folder of your own",
                      file.string()));
    }
    std::string magic(kMagic.size(), '\0');
    std::uint32_t format = 0;
    if (!reader.take(magic.data(), magic.size()) || magic != kMagic ||
        !reader.take(&format, sizeof format)) {
      return std::nullopt;
    }
    if (format > kCommitFormat) {
      if (!ends_in_checksum(reader)) return std::nullopt;
      throw UsageError(
          fmt::format("'{}' has format {}, and this Roundel reads up to {}; upgrade it",
                      file.string(), format, kCommitFormat));
    }
    return read_parts(reader);
  } catch (const std::system_error& error) {
    throw UsageError(fmt::format("cannot read '{}': {}", file.string(), error.code().message()));
  }
}

fs::path unfinished(const fs::path& file) { return file.string().append(kUnfinished); }

void remove_unfinished(const fs::path& folder) {
  for (const std::string& name : names_in(folder)) {
    if (name.ends_with(kUnfinished) &&
        CommitName::parse(name.substr(0, name.size() - kUnfinished.size()))) {
      unlink((folder / name).c_str());
    }
  }
}

}  // namespace roundel::state
