#include "data/prepare/transcode.h"

#include "cli/data/command.h"
#include "cli/data/table_flags.h"
#include "data/prepare/workspace.h"

namespace roundel::cli {

void transcode(Arguments arguments) {
  DataCommand command("transcode",
                      "Converts CSV files that hold ids and numbers already to tf_raw data.\n"
                      "A feature spec with chunks of `type: csv` describes them.");
  std::string input;
  std::string output;
  std::string spec_in(data::kSpecFile);
  std::string spec_out(data::kSpecFile);
  std::int64_t chunk_size = 65536;
  std::string decimal = "auto";
  FlagSet& flags = command.flags();
  flags.add("input", &input, "The directory that holds the spec.").required();
  flags.add("output", &output, "The directory to write.").required();
  flags.add("feature_spec_in", &spec_in, "The spec, relative to --input.");
  flags.add("feature_spec_out", &spec_out, "The name of the spec to write.");
  flags.add("chunk_size", &chunk_size, "Has no effect: files are always streamed.").within(1);
  TableFlags table(flags);
  flags.add("decimal", &decimal, "The decimal mark.").one_of({"auto", "point", "comma"});
  if (!command.parse(arguments)) return;
  if (flags.given("chunk_size"))
    print_line("--chunk_size has no effect: files are always streamed.");

  data::TranscodeOptions options{.format = table.format()};
  if (decimal != "auto") options.decimal = decimal == "point" ? '.' : ',';
  data::transcode(command.job(output), std::filesystem::path(input) / spec_in, spec_out, options);
}

}  // namespace roundel::cli
