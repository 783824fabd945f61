#include "data/prepare/csv.h"

#include "cli/data/command.h"
#include "cli/data/table_flags.h"

namespace roundel::cli {

void csv(DataArguments arguments) {
  DataCommand command("csv",
                      "Prepares a table, plain or gzip, as tf_raw data: finds each column's kind,\n"
                      "builds vocabularies and normalises numbers, all from the training file.\n"
                      "Columns are given by name or by position, counted from 0.");
  data::CsvOptions options;
  std::string train;
  std::string test;
  std::string output;
  std::string decimal = "auto";
  std::int64_t threshold = 1;
  bool shuffle = false;
  std::int64_t seed = 0;
  FlagSet& flags = command.flags();
  flags.add("train", &train, "The file of the training split.").required();
  flags.add("test", &test, "The file of the test split, with the same columns.").required();
  flags.add("label", &options.label, "The column to predict. It must have two values.").required();
  flags.add("output", &output, "The directory to write.").required();
  flags.add("positive", &options.positive,
            "The label that counts as 1; by default the larger number, the word for yes, or the "
            "rarer value.");
  flags.add("categorical", &options.categorical,
            "Columns that are categorical even if they hold numbers.");
  flags.add("ignore", &options.ignore, "Columns to leave out.");
  flags.add("missing", &options.missing,
            "Marks of a missing value, besides an empty cell, ?, NA, null and the like.");
  flags.add("frequency_threshold", &threshold, "Categories seen fewer times share id 0.").within(0);
  flags.add("shuffle", &shuffle, "Shuffle the training rows. The trainer reads them in order.");
  flags.add("seed", &seed, "Decides the order under --shuffle.").within(0);
  TableFlags table(flags);
  flags.add("decimal", &decimal, "The decimal mark.").one_of({"auto", "point", "comma"});
  if (!command.parse(arguments)) return;
  if (!shuffle) command.forbid("seed", "without --shuffle");

  options.train = train;
  options.test = test;
  options.format = table.format();
  if (decimal != "auto") options.decimal = decimal == "point" ? '.' : ',';
  options.frequency_threshold = static_cast<std::uint64_t>(threshold);
  if (shuffle) options.shuffle_seed = seed;
  data::prepare_csv(command.job(output), options);
}

}  // namespace roundel::cli
