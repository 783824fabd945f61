#include "data/prepare/workspace.h"

#include <algorithm>
#include <utility>

#include "data/refuse.h"
#include "data/yaml.h"
#include "os/file.h"

namespace roundel::data {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWorkDirectory = ".roundel-unfinished";

std::string read_bytes(const fs::path& path) {
  const InputFile file(path);
  std::string bytes(file.size(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::string fingerprint(const Job& job, const Recipe& recipe) {
  std::string text = fmt::format("{}\n{}\n{}\n{}\n{}\n", kPreparationVersion, job.chunk_bytes,
                                 recipe.command, recipe.options, recipe.spec_file);
  for (const fs::path& input : recipe.inputs) {
    const std::uint64_t size = InputFile(input).size();
    text += fmt::format("{} {} {}\n", quote_path(fs::canonical(input)), size,
                        fs::last_write_time(input).time_since_epoch().count());
  }
  return text;
}

/// Relative to `root`, in order.
std::vector<fs::path> files_under(const fs::path& root) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    if (!entry.is_directory()) files.push_back(entry.path().lexically_relative(root));
  }
  std::ranges::sort(files);
  return files;
}

/// An output directory, which one process at a time may hold.
class Destination {
 public:
  Destination(const Job& job, const Recipe& recipe)
      : job_(job), recipe_(recipe), output_(job.output), work_(output_ / kWorkDirectory) {
    if (fs::exists(output_) && !fs::is_directory(output_)) {
      refuse("the output {} is a file, not a directory", quote_path(output_));
    }
    // A save has a copy of its data's preparation, whose list would make its vocabularies ours.
    if (is_present(output_ / "checkpoint.json")) {
      refuse("the output {} holds a checkpoint; choose another directory", quote_path(output_));
    }
    created_ = !fs::exists(output_);
    make_directories(output_);
    lock_ = lock_directory(output_);
    if (!lock_) refuse("another process is preparing data in {}", quote_path(output_));
    read_manifest();
    protect_other_files();
  }

  [[nodiscard]] const fs::path& work() const { return work_; }
  [[nodiscard]] bool is_sealed() const { return fs::exists(work_ / "sealed"); }

  void begin(const std::string& identity) const {
    if (fs::exists(work_ / "recipe")) {
      if (read_bytes(work_ / "recipe") == identity) {
        job_.report(fmt::format("Resuming the interrupted run in {}.", quote_path(output_)));
        return;
      }
      job_.report("An interrupted run had other inputs or options; starting again.");
    }
    remove_work();
    make_directories(work_ / "staged");
    write_file_atomically(work_ / "recipe", identity);
  }

  /// Completes the staged data set.
  void seal(const Prepared& prepared) const {
    const fs::path staged = work_ / "staged";
    write_file_atomically(staged / recipe_.spec_file, format_feature_spec(prepared.spec));
    std::string manifest =
        fmt::format("format_version: {}\ncommand: {}\n{}files:\n- {}\n", kPreparationVersion,
                    recipe_.command, prepared.details, yaml_string(recipe_.spec_file));
    for (const fs::path& file : files_under(staged)) {
      if (file == recipe_.spec_file) continue;
      // Whoever can remove the obstacle should find the work still here, so this is no UsageError.
      if (is_foreign(file)) throw Error(obstacle(file));
      manifest += fmt::format("- {}\n", yaml_string(file.native()));
    }
    write_file_atomically(work_ / kPreparationFile, manifest);
    check_readable(prepared.spec);
    write_file_atomically(work_ / "sealed", "");
  }

  /// Can be repeated from any point. At every point the manifest lists all that is ours.
  void publish() const {
    const fs::path staged = work_ / "staged";
    if (fs::exists(work_ / kPreparationFile)) {
      remove_previous();
      rename_durably(work_ / kPreparationFile, output_ / kPreparationFile);
    }
    std::vector<fs::path> directories;
    for (const fs::path& file : files_under(staged)) {
      if (file == recipe_.spec_file) continue;
      const fs::path directory = (output_ / file).parent_path();
      make_directories(directory);
      fs::rename(staged / file, output_ / file);
      if (directories.empty() || directories.back() != directory) directories.push_back(directory);
    }
    for (const fs::path& directory : directories) sync_directory(directory);
    if (fs::exists(staged / recipe_.spec_file)) {
      rename_durably(staged / recipe_.spec_file, output_ / recipe_.spec_file);
    }
    remove_work();
  }

  void abandon() const {
    remove_work();
    std::error_code ignored;  // It stays if somebody has put something there.
    if (created_) fs::remove(output_, ignored);
  }

 private:
  /// Names can make a spec or a preparation larger than its reader takes.
  void check_readable(const FeatureSpec& spec) const {
    try {
      const bool names_files = !spec.chunks(Split::kTrain).empty();
      load_feature_spec(work_ / "staged" / recipe_.spec_file,
                        names_files ? SpecUse::kSplitBinary : SpecUse::kTfRecords);
      find_preparation(work_);
    } catch (const UsageError& error) {
      refuse(
          "the trainer could not read this data set, so it needs fewer columns or shorter names: "
          "{}",
          error.what());
    }
  }

  void read_manifest() {
    if (!fs::exists(output_ / kPreparationFile)) return;
    const YamlDocument manifest = read_preparation_file(output_);
    const YamlNode& files = manifest.member(manifest.root(), "files", "the file");
    for (const std::string& name : manifest.texts(files, "'files'")) {
      const fs::path& file = previous_.emplace_back(name);
      if (file.empty() || file.is_absolute() || std::ranges::count(file, "..") > 0) {
        manifest.refuse_at(files, excerpt(name) + " lies outside the data set");
      }
    }
  }

  [[nodiscard]] bool is_foreign(const fs::path& file) const {
    return is_present(output_ / file) && std::ranges::count(previous_, file) == 0;
  }

  [[nodiscard]] std::string obstacle(const fs::path& file) const {
    return fmt::format(
        "{} is in the way, and `roundel data` did not write it; move it, or choose another "
        "directory",
        quote_path(output_ / file));
  }

  void protect_other_files() const {
    if (is_foreign(recipe_.spec_file)) refuse("{}", obstacle(recipe_.spec_file));
    for (const Split split : kSplits) {
      const fs::path directory = output_ / name_of(split);
      if (previous_.empty() && fs::exists(directory) && !fs::is_empty(directory)) {
        refuse("{}", obstacle(name_of(split)));
      }
    }
    for (const fs::path& input : recipe_.inputs) {
      if (std::ranges::count(previous_, fs::relative(input, output_)) > 0) {
        refuse("the output would replace its own input {}; choose another directory",
               quote_path(input));
      }
    }
  }

  /// The spec is listed first, so what remains at any point is not taken for a data set.
  void remove_previous() const {
    if (previous_.empty()) return;
    job_.report(fmt::format("Replacing the data set that was in {}.", quote_path(output_)));
    for (const fs::path& file : previous_) {
      fs::remove(output_ / file);
      if (file == previous_.front()) sync_directory(output_);
      for (fs::path parent = file.parent_path(); !parent.empty(); parent = parent.parent_path()) {
        std::error_code not_empty;
        if (!fs::is_symlink(output_ / parent)) fs::remove(output_ / parent, not_empty);
      }
    }
  }

  /// Without its recipe, a half-removed directory is not mistaken for work to resume.
  void remove_work() const {
    fs::remove(work_ / "recipe");
    fs::remove_all(work_);
  }

  const Job& job_;
  const Recipe& recipe_;
  fs::path output_;
  fs::path work_;
  bool created_ = false;
  std::optional<FileDescriptor> lock_;
  std::vector<fs::path> previous_;
};

}  // namespace

Workspace::Workspace(const Job& job, fs::path root) : job_(job), root_(std::move(root)) {}

fs::path Workspace::staged(const fs::path& path) const {
  fs::path result = root_ / "staged" / path;
  make_directories(result.parent_path());
  return result;
}

fs::path Workspace::scratch(std::string_view name) const {
  return root_ / fmt::format("{}.scratch", name);
}

Workspace::Notes Workspace::once(std::string_view name, const std::function<Notes()>& step) const {
  const fs::path record = root_ / fmt::format("{}.done", name);
  Notes notes;
  if (fs::exists(record)) {
    const std::string text = read_bytes(record);
    for (std::size_t begin = 0; begin < text.size(); begin += notes.back().size() + 1) {
      notes.emplace_back(&text[begin]);
    }
    return notes;
  }
  notes = step();
  std::string text;
  for (const std::string& note : notes) text += note + '\0';
  write_file_atomically(record, text);
  return notes;
}

void Workspace::stage_vocabularies(const Preparation& preparation) const {
  once("vocabularies", [&] {
    preparation.verify();
    for (const fs::path& file : preparation.files()) {
      if (file == kPreparationFile) continue;
      fs::remove(staged(file));
      fs::copy_file(preparation.directory / file, staged(file));
      fs::permissions(staged(file), fs::perms::owner_write, fs::perm_options::add);
      OutputFile(staged(file), OutputFile::Mode::kKeep).sync();
    }
    return Notes();
  });
}

void prepare(const Job& job, const Recipe& recipe,
             const std::function<Prepared(const Workspace&)>& body) {
  if (recipe.spec_file == kPreparationFile || fs::path(recipe.spec_file).has_parent_path() ||
      recipe.spec_file.empty() || recipe.spec_file.starts_with('.')) {
    refuse("{} cannot be the name of a spec in the output directory", excerpt(recipe.spec_file));
  }
  const std::string identity = fingerprint(job, recipe);
  const Destination destination(job, recipe);
  destination.begin(identity);
  try {
    if (!destination.is_sealed()) destination.seal(body(Workspace(job, destination.work())));
    destination.publish();
  } catch (const UsageError&) {
    destination.abandon();
    throw;
  } catch (const std::runtime_error& error) {
    throw Error(fmt::format("{}; the same command resumes the work", error.what()));
  }
  job.report(fmt::format("Wrote {}.", quote_path(job.output / recipe.spec_file)));
}

}  // namespace roundel::data
