#include "bindings/python/yaml.h"

#include <array>
#include <string>

#include <fmt/core.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "data/yaml.h"
#include "os/text_input.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

using data::YamlNode;

std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// A command line need not be UTF-8, and a path in it must come back as it was.
nb::object text_of(const YamlNode& node) {
  return nb::steal(
      PyUnicode_DecodeUTF8(node.text.data(), std::ssize(node.text), "surrogateescape"));
}

const char* kind_of(const YamlNode& node) {
  constexpr std::array kNames{"null", "scalar", "list", "map"};
  return kNames[static_cast<std::size_t>(node.kind)];
}

nb::bytes read_text(const nb::bytes& path, std::size_t max_bytes) {
  const std::string file = string_of(path);
  const std::string text = [&] {
    const ReleasedGil released;
    return read_text_file(file, max_bytes);
  }();
  return nb::bytes(text.data(), text.size());
}

/// `place` names a line and a column for messages.
std::vector<YamlNode::Pointer> parse(const nb::bytes& text, const nb::callable& place) {
  try {
    return data::parse_yaml(string_of(text));
  } catch (const data::YamlError& error) {
    const nb::object where =
        place(error.line, error.column).attr("encode")("utf-8", "backslashreplace");
    throw UsageError(fmt::format("{}: {}", string_of(nb::cast<nb::bytes>(where)), error.what()));
  }
}

}  // namespace

void bind_yaml(nb::module_& module) {
  nb::class_<YamlNode>(module, "YamlNode")
      .def_prop_ro("kind", &kind_of)
      .def_ro("line", &YamlNode::line)
      .def_ro("column", &YamlNode::column)
      .def_prop_ro("text", &text_of)
      .def_ro("items", &YamlNode::items)
      .def_ro("entries", &YamlNode::entries);
  module.def("read_text_file", &read_text, "path"_a, "max_bytes"_a);
  module.def("parse_yaml", &parse, "text"_a, "place"_a);
}

}  // namespace roundel::python
