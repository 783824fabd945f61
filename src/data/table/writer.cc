#include "data/table/writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>
#include <system_error>
#include <utility>

#include "core/text.h"
#include "data/file.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxLinks = 40;

RowFormat::Kind kind_of(const fs::path& path) {
  return lower_case(path.native()).ends_with(".jsonl") ? RowFormat::Kind::kJsonLines
                                                       : RowFormat::Kind::kCsv;
}

std::string system_cause() { return std::generic_category().message(errno); }

/// Where `path` leads, even if nothing is there yet.
fs::path follow_links(const fs::path& path) {
  std::error_code error;
  fs::path target = fs::absolute(path);
  for (int links = 0; fs::is_symlink(target, error); ++links) {
    if (links == kMaxLinks) refuse("--output {} is a link that leads to itself", quote_path(path));
    target = target.parent_path() / fs::read_symlink(target);
  }
  return target;
}

std::string link_to(const FileDescriptor& file) {
  return fmt::format("/proc/self/fd/{}", file.get());
}

bool leads_to_standard_output(const FileDescriptor& file) {
  struct stat own{};
  struct stat standard{};
  return ::fstat(file.get(), &own) == 0 && ::fstat(STDOUT_FILENO, &standard) == 0 &&
         own.st_dev == standard.st_dev && own.st_ino == standard.st_ino;
}

}  // namespace

PredictionWriter::PredictionWriter(fs::path path, std::span<const std::string> names,
                                   const fs::path& input, std::span<const fs::path> model_files)
    : path_(std::move(path)), format_(kind_of(path_), names) {
  std::error_code error;
  const fs::file_status status = fs::status(path_, error);
  if (fs::is_directory(status) || !path_.has_filename()) {
    refuse("--output {} is a folder; name a file", quote_path(path_));
  }
  if (fs::exists(status) && !fs::is_regular_file(status)) {
    file_ = FileDescriptor(::open(path_.c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC));
    if (!file_.is_open()) refuse("cannot write to {}: {}", quote_path(path_), system_cause());
    is_standard_output_ = leads_to_standard_output(file_);
    return;
  }
  if (fs::equivalent(path_, input, error)) {
    refuse("--output {} is the input, which it would overwrite", quote_path(path_));
  }
  for (const fs::path& file : model_files) {
    if (!fs::equivalent(path_, file, error)) continue;
    refuse("--output {} is a file of the model, which it would overwrite", quote_path(path_));
  }
  target_ = follow_links(path_);
  open_beside_target();
}

void PredictionWriter::open_beside_target() {
  const fs::path folder = target_.parent_path();
  std::random_device random;
  partial_ = folder / fmt::format(".partial-{:08x}{:08x}", random(), random());
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) refuse("cannot write to the folder {}: {}", quote_path(folder), error.message());
  file_ = FileDescriptor(::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666));
  if (file_.is_open() && is_present(link_to(file_))) return;
  file_ = FileDescriptor(::open(partial_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0666));
  if (!file_.is_open()) {
    refuse("cannot write to the folder {}: {}", quote_path(folder), system_cause());
  }
  is_named_ = true;
}

PredictionWriter::~PredictionWriter() {
  if (is_named_) ::unlink(partial_.c_str());
}

void PredictionWriter::fail() const {
  const std::string cause = system_cause();
  throw Error(fmt::format("cannot write {}: {}", quote_path(path_), cause));
}

void PredictionWriter::write(std::string_view rows) {
  const bool had_header = std::exchange(has_header_, true);
  for (std::string_view rest : {had_header ? "" : std::string_view(format_.header()), rows}) {
    while (!rest.empty()) {
      const ssize_t count = ::write(file_.get(), rest.data(), rest.size());
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) fail();
      rest.remove_prefix(static_cast<std::size_t>(count));
    }
  }
}

void PredictionWriter::commit() {
  write("");
  if (target_.empty()) return file_.close();
  if (::fdatasync(file_.get()) != 0 && errno != EINVAL) fail();
  if (!is_named_ && ::linkat(AT_FDCWD, link_to(file_).c_str(), AT_FDCWD, partial_.c_str(),
                             AT_SYMLINK_FOLLOW) != 0) {
    fail();
  }
  is_named_ = true;
  if (std::rename(partial_.c_str(), target_.c_str()) != 0) fail();
  is_named_ = false;
  // A folder may allow writing and not reading, and then it cannot be synced.
  if (::access(target_.parent_path().c_str(), R_OK) == 0) sync_directory(target_.parent_path());
}

}  // namespace roundel::data
