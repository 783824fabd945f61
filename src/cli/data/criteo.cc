#include "data/prepare/criteo.h"

#include <vector>

#include "cli/data/command.h"
#include "cli/data/like.h"

namespace roundel::cli {

void criteo(Arguments arguments) {
  DataCommand command(
      "criteo",
      "Prepares Criteo's tab-separated click logs, plain or gzip, as tf_raw data.\n"
      "The first half of the last file is the test split and the rest validation;\n"
      "the other files are shuffled together for training. Of a lone file, as in\n"
      "Kaggle's edition, the end is the test split. Files without labels are left out.");
  data::CriteoOptions options;
  std::string output;
  std::optional<std::string> like;
  std::vector<std::string> files;
  bool no_logarithm = false;
  std::int64_t seed = 0;
  FlagSet& flags = command.flags();
  flags.add_positionals("FILE...", &files);
  flags.add("output", &output, "The directory to write.").required();
  flags.add("like", &like, kLikeHelp);
  flags
      .add("test_share", &options.test_share,
           "The share of a lone file that is the test split; by default 0.1.")
      .within(0, 1);
  flags.add("encoding", &options.encoding, "Of files without a byte-order mark; by default UTF-8.");
  flags.add("frequency_threshold", &options.frequency_threshold,
            "Values seen fewer times share id 0. N for all columns, and COLUMN:N for one of "
            "columns 14 to 39, separated by commas.");
  flags.add("no_numeric_log_col", &no_logarithm, "Keep the numbers, instead of taking ln(x + 3).");
  flags.add("match_published", &options.match_published,
            "As in the published data, count the last file in the vocabularies too, and store a "
            "missing number as 0, like a raw -2.");
  flags.add("seed", &seed, "Decides the order of the training rows.").within(0);
  if (!command.parse(arguments)) return;
  if (like) {
    command.forbid("frequency_threshold", "with --like, which settles the ids");
    options.like = load_like(*like, data::Preparation::Input::kCriteo);
  } else if (options.test_share == 1) {
    command.forbid("test_share",
                   "at 1 without --like: no rows would be left to learn the ids from");
  }

  options.files.assign(files.begin(), files.end());
  options.logarithm = !no_logarithm;
  options.seed = static_cast<std::uint64_t>(seed);
  data::prepare_criteo(command.job(output), options);
}

}  // namespace roundel::cli
