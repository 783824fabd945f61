#include "cli/data/table_flags.h"

namespace roundel::cli {

TableFlags::TableFlags(FlagSet& flags) {
  flags.add("separator", &separator_, "One character, tab or space.");
  flags.add("header", &header_, "Whether the files name their columns.")
      .one_of({"auto", "yes", "no"});
  flags.add("quoting", &quoting_, "How a quote within quotes is written; none if quotes are text.")
      .one_of({"auto", "doubled", "backslash", "none"});
  flags.add("encoding", &encoding_,
            "Of files without a byte-order mark, such as windows-1252; by default UTF-8.");
}

data::TableFormat TableFlags::format() const {
  return {.encoding = encoding_,
          .separator = data::parse_separator(separator_),
          .quoting = data::parse_quoting(quoting_),
          .has_header = header_ == "auto" ? std::nullopt : std::optional(header_ == "yes")};
}

}  // namespace roundel::cli
