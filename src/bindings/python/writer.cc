#include "bindings/python/writer.h"

#include <cerrno>
#include <cmath>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "data/crc32c.h"
#include "data/table/writer.h"
#include "os/file.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

namespace fs = std::filesystem;
using data::PredictionWriter;

constexpr std::size_t kBufferBytes = std::size_t{1} << 16;

/// A file's name may hold lone surrogates, which strict UTF-8 refuses.
nb::bytes encode(nb::handle text) {
  PyObject* bytes = PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass");
  if (bytes == nullptr) throw nb::python_error();
  return nb::steal<nb::bytes>(bytes);
}

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void write_all(PredictionWriter& writer, const nb::iterable& rows) {
  std::string text;
  for (const nb::handle row : rows) {
    const nb::bytes input = encode(nb::object(row[0]));
    const bool has_failed = row[1].is_none();
    const nb::bytes label = has_failed ? nb::bytes("") : encode(nb::object(row[1]));
    const double score = has_failed ? NAN : nb::cast<double>(row[2]);
    std::vector<std::optional<std::string_view>> cells{view_of(input), std::nullopt};
    if (!has_failed) cells.back() = view_of(label);
    writer.format().begin_row(cells, text);
    writer.format().end_row(std::isfinite(score) ? fmt::format("{:.6f}", score) : "", text);
    if (text.size() < kBufferBytes) continue;
    const ReleasedGil released;
    writer.write(text);
    text.clear();
  }
  const ReleasedGil released;
  writer.write(text);
  writer.commit();
}

/// Fails with OSError, as Python's own functions on files do.
template <typename Call>
void on_files(Call call) {
  try {
    const ReleasedGil released;
    call();
  } catch (const FileError& error) {
    errno = error.cause().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

}  // namespace

void bind_writer(nb::module_& module) {
  module.def(
      "sync_tree", [](const fs::path& path) { on_files([&] { sync_tree(path); }); }, "path"_a);
  module.def(
      "rename_durably",
      [](const fs::path& from, const fs::path& to) { on_files([&] { rename_durably(from, to); }); },
      "source"_a, "target"_a);
  module.def(
      "crc32c", [](const nb::bytes& bytes) { return data::crc32c(view_of(bytes)); }, "data"_a);

  nb::class_<PredictionWriter>(module, "PredictionWriter")
      .def(
          "__init__",
          [](PredictionWriter* self, const fs::path& path, const fs::path& input,
             const std::vector<fs::path>& model_files) {
            const std::vector<std::string> names{"input", "label"};
            new (self) PredictionWriter(path, names, input, model_files);
          },
          "path"_a, "input"_a, "model_files"_a, nb::call_guard<ReleasedGil>())
      .def("write_all", &write_all, "rows"_a);
}

}  // namespace roundel::python
