#include "data/synthetic.h"

#include <algorithm>
#include <vector>

#include "cli/data/command.h"
#include "data/prepare/transcribe.h"
#include "data/refuse.h"
#include "data/yaml.h"
#include "os/file.h"
#include "os/text_input.h"

namespace roundel::cli {
namespace {

/// Replaces only a spec like itself, never one that real data depends on.
void write_spec(const std::filesystem::path& file, const data::FeatureSpec& spec) {
  if (std::filesystem::exists(file)) {
    const bool is_alike =
        !std::filesystem::exists(file.parent_path() / "train") &&
        read_text_file(file, data::kMaxYamlBytes).ends_with("source_spec: null\nmetadata: {}\n");
    if (!is_alike) {
      data::refuse("{} exists, and is not merely a synthetic spec; move it, or choose another name",
                   quote_path(file));
    }
  }
  make_directories(file.parent_path());
  write_file_atomically(file, data::format_feature_spec(spec));
  print_line(fmt::format("Wrote {}.", quote_path(file)));
}

}  // namespace

void synthetic(Arguments arguments) {
  DataCommand command("synthetic",
                      "Writes a spec for --dataset_type=synthetic (--dst), or such data itself\n"
                      "(--output). Ids follow a power law; labels are coin flips.");
  std::string spec_file;
  std::string output;
  std::string variant = "criteo_t15_synthetic";
  std::vector<std::int64_t> cardinalities;
  std::vector<std::int64_t> hotness{1};
  std::vector<double> alpha{1.45};
  std::int64_t numerical = 13;
  std::string type = "auto";
  std::int64_t batch_size = 65536;
  std::int64_t train_batches = 16;
  std::int64_t test_batches = 2;
  std::int64_t seed = 0;
  FlagSet& flags = command.flags();
  flags.add("dst", &spec_file, "The spec file to write.");
  flags.add("output", &output, "The directory to write data to.");
  flags.add("variant", &variant, "Criteo's cardinalities at a frequency threshold of 15, 3 or 0.")
      .one_of(data::synthetic_variants());
  flags.add("cardinalities", &cardinalities, "The rows of each table, instead of a variant.");
  flags.add("hotness", &hotness, "Ids in a sample: one value, or one for each table.");
  flags.add("alpha", &alpha, "The power law's exponent: one value, or one for each table.");
  flags.add("num_numerical_features", &numerical, "How many numerical features.").within(0);
  flags.add("dataset_type", &type, "The format; auto is tf_raw unless a table is multi-hot.")
      .one_of({"auto", "tf_raw", "split_tfrecords"});
  flags.add("batch_size", &batch_size, "Samples in a batch.").within(1, kMaxBatchSize);
  flags.add("train_batches", &train_batches, "Batches in the training split.").within(0);
  flags.add("test_batches", &test_batches, "Batches in the test split.").within(0);
  flags.add("seed", &seed, "Decides the values.").within(0);
  if (!command.parse(arguments)) return;
  if (spec_file.empty() == output.empty()) {
    data::refuse("give either --dst FILE, for a spec, or --output DIRECTORY, for data");
  }

  if (flags.given("cardinalities")) {
    command.forbid("variant", "with --cardinalities");
  } else {
    cardinalities = data::variant_cardinalities(variant);
  }
  const data::FeatureSpec spec = data::synthetic_spec(cardinalities, hotness, alpha, numerical);
  if (output.empty()) {
    for (const char* flag :
         {"dataset_type", "batch_size", "train_batches", "test_batches", "seed", "threads"}) {
      command.forbid(flag, "without --output");
    }
    return write_spec(spec_file, spec);
  }

  if (type == "auto") {
    const bool multi_hot = std::ranges::any_of(hotness, [](std::int64_t ids) { return ids > 1; });
    type = multi_hot ? "split_tfrecords" : "tf_raw";
  }
  const data::Dataset source(spec, {.seed = static_cast<std::uint64_t>(seed),
                                    .train_batches = static_cast<std::size_t>(train_batches),
                                    .test_batches = static_cast<std::size_t>(test_batches)});
  print_line(fmt::format("Writing {} data.", type));
  data::transcribe(command.job(output),
                   {.command = "synthetic",
                    .options = fmt::format("{} {} {}", seed, train_batches, test_batches),
                    .inputs = {}},
                   source,
                   {.format = data::parse_format(type),
                    .batch_size = static_cast<std::size_t>(batch_size),
                    .record_size = static_cast<std::size_t>(batch_size)});
}

}  // namespace roundel::cli
