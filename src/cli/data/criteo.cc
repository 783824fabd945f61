#include "data/prepare/criteo.h"

#include <vector>

#include "cli/data/command.h"

namespace roundel::cli {

void criteo(DataArguments arguments) {
  DataCommand command("criteo",
                      "Prepares Criteo's tab-separated click logs, plain or gzip, as tf_raw data.\n"
                      "The first half of the last file is the test split and the rest validation;\n"
                      "the other files are shuffled together for training.");
  data::CriteoOptions options;
  std::string output;
  std::vector<std::string> files;
  bool no_logarithm = false;
  std::int64_t seed = 0;
  FlagSet& flags = command.flags();
  flags.add_positionals("FILE...", &files);
  flags.add("output", &output, "The directory to write.").required();
  flags.add("frequency_threshold", &options.frequency_threshold,
            "Values seen fewer times share id 0. N for all columns, and COLUMN:N for one of "
            "columns 14 to 39, separated by commas.");
  flags.add("no_numeric_log_col", &no_logarithm, "Keep the numbers, instead of taking ln(x + 3).");
  flags.add("match_published", &options.match_published,
            "As in the published data, count the last file in the vocabularies too, and store a "
            "missing number as 0, like a raw -2.");
  flags.add("seed", &seed, "Decides the order of the training rows.").within(0);
  if (!command.parse(arguments)) return;

  options.files.assign(files.begin(), files.end());
  options.logarithm = !no_logarithm;
  options.seed = static_cast<std::uint64_t>(seed);
  data::prepare_criteo(command.job(output), options);
}

}  // namespace roundel::cli
