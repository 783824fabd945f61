#include "data/prepare/transcribe.h"

#include "cli/data/command.h"
#include "data/refuse.h"

namespace roundel::cli {

void transcribe(Arguments arguments) {
  DataCommand command("transcribe", "Converts a data set to tf_raw or split_tfrecords.");
  std::string source_path = "synthetic_dataset";
  std::string output = "synthetic_dataset";
  std::string source_type = "tf_raw";
  std::string output_type = "split_tfrecords";
  std::string source_spec(data::kSpecFile);
  data::Recipe recipe{.command = "transcribe", .options = "", .inputs = {}};
  std::int64_t batch_size = 65536;
  std::int64_t record_size = 65536;
  std::int64_t train_batches = -1;
  std::int64_t test_batches = -1;
  std::int64_t seed = 0;
  bool train_only = false;
  bool use_spec = true;
  FlagSet& flags = command.flags();
  flags.add("src_dataset_path", &source_path, "The directory that holds the source's spec.");
  flags.add("src_dataset_type", &source_type, "The source's format.")
      .one_of({"tf_raw", "split_tfrecords", "synthetic"});
  flags.add("src_feature_spec", &source_spec, "The source's spec, relative to its directory.");
  flags.add("src_batch_size", &batch_size, "The size of the batches that the limits count.")
      .within(1, kMaxBatchSize);
  flags.add("dst_dataset_path", &output, "The directory to write, which must be another.");
  flags.add("dst_dataset_type", &output_type, "The format to write.")
      .one_of({"tf_raw", "split_tfrecords"});
  flags.add("dst_feature_spec", &recipe.spec_file, "The name of the spec to write.");
  flags.add("dst_prebatch_size", &record_size, "Samples in each TFRecord.")
      .within(1, kMaxBatchSize);
  flags.add("max_batches_train", &train_batches, "At most this many batches; -1 for all.")
      .within(-1);
  flags.add("max_batches_test", &test_batches, "The same for the test split.").within(-1);
  flags.add("train_only", &train_only, "Leave the test split empty.");
  flags.add("seed", &seed, "Decides synthetic data.").within(0);
  flags.add(
      "src_synthetic_dataset_use_feature_spec", &use_spec,
      "If false, synthetic data has 13 numerical features and 26 tables of 1000 rows, with 20 "
      "ids a sample.");
  if (!command.parse(arguments)) return;

  if (train_only) {
    command.forbid("max_batches_test", "with --train_only");
    test_batches = 0;
  }
  const data::Format format = data::parse_format(source_type);
  if (format != data::Format::kSynthetic) {
    command.forbid("seed", "unless the source is synthetic");
    if (flags.given("src_synthetic_dataset_use_feature_spec")) {
      print_line("--src_synthetic_dataset_use_feature_spec has no effect on this source.");
    }
  } else if (train_batches < 0 || test_batches < 0) {
    data::refuse("synthetic data has no end; give --max_batches_train and --max_batches_test");
  }
  data::TranscribeOptions options{.format = data::parse_format(output_type),
                                  .batch_size = static_cast<std::size_t>(batch_size),
                                  .record_size = static_cast<std::size_t>(record_size)};
  if (options.format == data::Format::kSplitBinary && flags.given("dst_prebatch_size")) {
    print_line("--dst_prebatch_size has no effect on tf_raw.");
  }
  if (train_batches >= 0) options.max_batches[0] = train_batches;
  if (test_batches >= 0) options.max_batches[1] = test_batches;

  const data::SyntheticOptions synthetic{.seed = static_cast<std::uint64_t>(seed),
                                         .train_batches = options.max_batches[0].value_or(0),
                                         .test_batches = options.max_batches[1].value_or(0)};
  recipe.options = fmt::format("{} {}", source_type, seed);
  if (format == data::Format::kSynthetic && !use_spec) {
    for (const char* flag : {"src_dataset_path", "src_feature_spec"}) {
      command.forbid(flag, "for synthetic data without a spec");
    }
    const data::Dataset source(
        data::synthetic_spec(std::vector<std::int64_t>(26, 1000), {20}, {1.45}, 13), synthetic);
    return data::transcribe(command.job(output), recipe, source, options);
  }
  recipe.inputs.push_back(std::filesystem::path(source_path) / source_spec);
  if (format != data::Format::kSynthetic) {
    options.preparation = data::find_preparation(recipe.inputs[0].parent_path());
  }
  data::transcribe(command.job(output), recipe, {format, recipe.inputs[0], synthetic}, options);
}

}  // namespace roundel::cli
