#pragma once

#include <optional>
#include <string>

#include "cli/arguments.h"
#include "data/table/hints.h"

namespace roundel::cli {

/// The flags of every command that reads tables.
class TableFlags {
 public:
  explicit TableFlags(FlagSet& flags);
  TableFlags(const TableFlags&) = delete;
  TableFlags& operator=(const TableFlags&) = delete;

  /// Once the flags have been parsed. Throws UsageError.
  [[nodiscard]] data::TableFormat format() const;

 private:
  std::string separator_ = "auto";
  std::string header_ = "auto";
  std::string quoting_ = "auto";
  std::optional<std::string> encoding_;
};

}  // namespace roundel::cli
