#include "bindings/python/table.h"

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "data/refuse.h"
#include "data/table/cells.h"
#include "data/table/names.h"
#include "data/table/rows.h"
#include "os/file.h"
#include "os/text_input.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

using data::TableLayout;
using data::TableRows;
using Texts = std::vector<std::string>;

/// Python holds all of a file's text.
constexpr std::size_t kMaxBytes = std::size_t{2} << 30;

void require_size(const std::filesystem::path& path, std::size_t bytes) {
  if (bytes <= kMaxBytes) return;
  data::refuse("{} is larger than the limit of {} GiB", quote_path(path), kMaxBytes >> 30);
}

TableLayout detect_table_of_texts(const std::filesystem::path& path, const Encoding& encoding,
                                  std::string_view separator, std::string_view quoting,
                                  std::optional<bool> has_header, Texts names, Texts usual_words,
                                  Texts known_values, bool may_have_one_column) {
  require_size(path, InputFile(path).size());
  return data::detect_layout(path, {.format = {.encoding = encoding,
                                               .separator = data::parse_separator(separator),
                                               .quoting = data::parse_quoting(quoting),
                                               .has_header = has_header},
                                    .names = std::move(names),
                                    .usual_words = std::move(usual_words),
                                    .known_values = std::move(known_values),
                                    .may_have_one_column = may_have_one_column,
                                    .holds_prose = true,
                                    .has_boolean_header_flag = true});
}

nb::list read_rows(const TableLayout& layout) {
  nb::list all;
  data::ChunkReader reader(data::text_of(layout), std::size_t{1} << 20);
  std::string buffer;
  std::size_t bytes = 0;
  for (data::TextChunk chunk; !chunk.is_last;) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    chunk = reader.next(buffer);
    require_size(layout.path, bytes += chunk.text.size());
    for (TableRows rows(layout, chunk); rows.next_of_any_kind();) {
      nb::list cells;
      for (std::size_t column = 0; column < layout.width; ++column) {
        cells.append(rows.verbatim(column));
      }
      all.append(nb::make_tuple(rows.line(), rows.kind() == TableRows::Kind::kHeader, cells));
    }
  }
  return all;
}

}  // namespace

void bind_table(nb::module_& module) {
  nb::class_<TableLayout>(module, "TableLayout")
      .def_ro("header", &TableLayout::header)
      .def_ro("title_rows", &TableLayout::title_rows)
      .def_prop_ro("width", [](const TableLayout& layout) { return layout.width; })
      .def("find", &TableLayout::find, "name"_a)
      .def("read_rows", &read_rows);
  module.def("detect_table_of_texts", &detect_table_of_texts, "path"_a, nb::kw_only(),
             "encoding"_a.none(), "separator"_a, "quoting"_a, "has_header"_a.none(), "names"_a,
             "usual_words"_a, "known_values"_a, "may_have_one_column"_a,
             nb::call_guard<ReleasedGil>());
  module.def(
      "read_text",
      [](const std::filesystem::path& path, const Encoding& encoding) {
        std::error_code is_pipe;
        const std::size_t bytes = std::filesystem::file_size(path, is_pipe);
        require_size(path, is_pipe ? 0 : bytes);
        return read_text_file(path, kMaxBytes, encoding, kNameTheEncoding);
      },
      "path"_a, "encoding"_a.none(), nb::call_guard<ReleasedGil>());
  module.def("is_missing", &data::is_missing, "cell"_a);
  module.def("is_missing_number", &data::is_missing_number, "cell"_a);
  module.def("is_number", &data::is_number, "cell"_a);
  module.def("words_of", &data::words_of, "name"_a);
}

}  // namespace roundel::python
