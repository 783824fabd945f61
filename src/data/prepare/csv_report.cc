#include "data/prepare/csv_report.h"

#include <algorithm>
#include <set>

#include "data/refuse.h"
#include "os/file.h"

namespace roundel::data {

std::string remark_on(std::size_t rows, std::string_view what) {
  return rows == 0 ? "" : fmt::format(", {} {}", rows, what);
}

void report_columns(const Job& job, const CsvSchema& schema, std::span<const std::string> remarks) {
  const std::vector<PreparedColumn>& columns = schema.preparation.columns;
  std::size_t name_width = 0;
  std::set<std::string_view> names;
  for (const PreparedColumn& column : columns) {
    name_width = std::max(name_width, excerpt(column.name).size());
    names.insert({column.name, column.full_name});
  }
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const std::string& reason = schema.reasons[i];
    job.report(fmt::format("{:>4}  {:<{}}  {:<11}  {}{}{}", i, excerpt(columns[i].name), name_width,
                           name_of(columns[i].kind), remarks[i],
                           remarks[i].empty() || reason.empty() ? "" : "; ", reason));
  }
  for (std::size_t file = 0; file < schema.layouts.size(); ++file) {
    const TableLayout& layout = schema.layouts[file];
    const std::set<std::optional<std::size_t>> matched(schema.positions[file].begin(),
                                                       schema.positions[file].end());
    for (std::size_t i = 0; i < layout.header.size(); ++i) {
      if (matched.contains(i) || names.contains(layout.header[i])) continue;
      job.report(fmt::format("The column {} is only in {}, and is ignored.",
                             excerpt(layout.header[i]),
                             file > 0 ? "the test file" : quote_path(layout.path)));
    }
  }
}

}  // namespace roundel::data
