#include "data/table/writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/text.h"
#include "data/refuse.h"
#include "os/file.h"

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
  const fs::path target = follow_links(path_);
  const fs::path folder = target.parent_path();
  fs::create_directories(folder, error);
  if (error) refuse("cannot write to the folder {}: {}", quote_path(folder), error.message());
  try {
    replacement_.emplace(target);
  } catch (const Error& failure) {
    refuse("cannot write to the folder {}: {}", quote_path(folder), failure.what());
  }
}

void PredictionWriter::fail() const {
  const std::string cause = system_cause();
  throw Error(fmt::format("cannot write {}: {}", quote_path(path_), cause));
}

void PredictionWriter::write(std::string_view rows) {
  const bool had_header = std::exchange(has_header_, true);
  for (std::string_view rest : {had_header ? "" : std::string_view(format_.header()), rows}) {
    if (replacement_) {
      replacement_->write(rest);
      continue;
    }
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
  if (replacement_) replacement_->commit();
  file_.close();
}

}  // namespace roundel::data
