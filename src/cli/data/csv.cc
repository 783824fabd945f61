#include "data/prepare/csv.h"

#include "cli/data/command.h"
#include "cli/data/like.h"
#include "cli/data/table_flags.h"
#include "data/refuse.h"

namespace roundel::cli {

void csv(Arguments arguments) {
  DataCommand command("csv",
                      "Prepares a table, plain or gzip, as tf_raw data: finds each column's kind,\n"
                      "builds vocabularies and normalises numbers, all from the training rows.\n"
                      "Columns are given by name or by position, counted from 0.");
  data::CsvOptions options;
  std::string train;
  std::string test;
  std::string output;
  std::optional<std::string> like;
  std::string decimal = "auto";
  std::int64_t threshold = 1;
  bool shuffle = true;
  std::int64_t seed = 0;
  FlagSet& flags = command.flags();
  flags.add("train", &train, "The file of the training split. With --like, --test is enough.");
  flags.add("test", &test,
            "The file of the test split; by default a share of --train is held out.");
  flags.add("test_share", &options.test_share, "That share.").within(0, 1);
  flags.add("label", &options.label, "The column to predict. It must have two values.");
  flags.add("like", &like, kLikeHelp);
  flags.add("output", &output, "The directory to write.").required();
  flags.add("positive", &options.positive,
            "The label that counts as 1; by default the larger number, the word for yes, or the "
            "rarer value.");
  flags.add("skip_unlabelled", &options.skip_unlabelled, "Leave out rows whose label is missing.");
  flags.add("categorical", &options.categorical,
            "Columns that are categorical even if they hold numbers.");
  flags.add("numerical", &options.numerical,
            "Columns that are quantities even if they look like ids.");
  flags.add("ignore", &options.ignore, "Columns to leave out.");
  flags.add("missing", &options.missing,
            "Marks of a missing value, besides an empty cell, ?, NA, null and the like.");
  flags.add("frequency_threshold", &threshold, "Categories seen fewer times share id 0.").within(0);
  flags.add("shuffle", &shuffle,
            "Shuffle the training rows. With --noshuffle the trainer keeps their order too, and "
            "the last rows are held out.");
  flags.add("seed", &seed, "Decides the order, and which rows are held out.").within(0);
  TableFlags table(flags);
  flags.add("decimal", &decimal, "The decimal mark.").one_of({"auto", "point", "comma"});
  if (!command.parse(arguments)) return;
  if (!shuffle) command.forbid("seed", "with --noshuffle");
  if (flags.given("test")) command.forbid("test_share", "with --test");
  if (flags.given("test") && test.empty()) data::refuse("the name of the test file is empty");
  if (train.empty() && (!like || test.empty()))
    data::refuse("--train is required{}", like ? ", or else --test" : "");
  if (like) {
    command.forbid("frequency_threshold", "with --like, which settles the ids");
    options.like = load_like(*like, data::Preparation::Input::kCsv);
  } else if (!flags.given("label")) {
    data::refuse("--label is required, unless --like names a model");
  } else if (options.test_share == 1) {
    command.forbid("test_share",
                   "at 1 without --like: no rows would be left to learn the ids from");
  }

  options.train = train;
  options.test = test;
  options.format = table.format();
  if (decimal != "auto") options.decimal = decimal == "point" ? '.' : ',';
  options.frequency_threshold = static_cast<std::uint64_t>(threshold);
  options.seed = shuffle ? std::optional<std::uint64_t>(seed) : std::nullopt;
  data::prepare_csv(command.job(output), options);
}

}  // namespace roundel::cli
