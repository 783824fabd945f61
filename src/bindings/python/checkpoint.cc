#include "bindings/python/checkpoint.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/gil.h"
#include "data/encoding/cell_encoding.h"
#include "data/encoding/vocabulary.h"
#include "data/real.h"
#include "recommender/checkpoint/checkpoint_files.h"
#include "recommender/checkpoint/checkpoint_store.h"
#include "recommender/checkpoint/model_preparation.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace roundel::python {
namespace {

namespace fs = std::filesystem;
using data::ColumnKind;
using data::Preparation;

/// Which other spellings of a whole number find its id: none, "17.0" for 17, or also "017".
enum class Spelling : std::uint8_t { kExact, kAnyFraction, kAnyZeros };

class Checkpoint {
 public:
  Checkpoint(const fs::path& path, const std::optional<fs::path>& dataset)
      : files_(path),
        preparation_(recommender::preparation_for(
            architecture(), files_.preparation ? &*files_.preparation : nullptr, dataset)) {
    if (preparation_ && !files_.preparation) preparation_->verify();
    for (recommender::StoredArray& array : files_.arrays) {
      if (array.info.plane == 0) weights_[fs::path(array.info.file).replace_extension()] = &array;
    }
  }
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;

  [[nodiscard]] const recommender::Architecture& architecture() const {
    return files_.manifest.architecture;
  }

  /// What the user must be told, if anything.
  [[nodiscard]] std::string note() const {
    return preparation_ && !files_.preparation ? recommender::kUncheckedIds : "";
  }

  [[nodiscard]] nb::dict shapes() const {
    nb::dict shapes;
    for (const auto& [name, array] : weights_) shapes[name.c_str()] = array->info.shape;
    return shapes;
  }

  /// Those of the raw columns, or else of the feature spec, or else numbered.
  [[nodiscard]] std::vector<std::string> names(ColumnKind kind) const {
    const bool are_numbers = kind == ColumnKind::kNumerical;
    std::vector<std::string> names;
    if (preparation_) {
      for (const std::size_t index : preparation_->columns_of(kind)) {
        names.push_back(preparation_->columns[index].name);
      }
      return names;
    }
    names = are_numbers ? files_.manifest.numerical_names : files_.manifest.categorical_names;
    const std::size_t count =
        are_numbers ? architecture().numerical_features : architecture().tables.size();
    while (names.size() < count) {
      names.push_back(fmt::format("{}_{}", are_numbers ? "num" : "cat", names.size()));
    }
    return names;
  }

  [[nodiscard]] nb::object describe_preparation() const {
    if (!preparation_) return nb::none();
    const Preparation& preparation = *preparation_;
    const bool is_table = preparation.input == Preparation::Input::kCsv;
    nb::list normalizations;
    for (const std::size_t index : preparation.columns_of(ColumnKind::kNumerical)) {
      const data::Normalization& scale = preparation.columns[index].normalization;
      normalizations.append(
          nb::make_tuple(scale.centre, scale.spread, scale.mean, scale.deviation));
    }
    nb::list vocabularies;
    for (const std::size_t index : preparation.columns_of(ColumnKind::kCategorical)) {
      const fs::path file = preparation.directory / data::vocabulary_file(vocabularies.size());
      vocabularies.append(nb::make_tuple(file, preparation.columns[index].vocabulary.values));
    }
    nb::list missing_numbers;
    for (const std::string& mark : preparation.missing) {
      if (const std::optional<double> value = data::parse_real(mark))
        missing_numbers.append(*value);
    }
    nb::dict facts;
    facts["command"] = std::string(preparation.command());
    facts["classes"] = nb::make_tuple(preparation.classes[0], preparation.classes[1]);
    facts["normalizations"] = normalizations;
    facts["logarithm"] = preparation.criteo_scale.logarithm;
    facts["missing_value"] = is_table ? 0 : preparation.criteo_scale.missing;
    facts["missing_numbers"] = missing_numbers;
    facts["vocabularies"] = vocabularies;
    return facts;
  }

  /// Keys and their ids. The plainer spellings of the whole numbers among the values are keys too.
  [[nodiscard]] nb::tuple vocabulary(std::size_t feature) const {
    if (!preparation_) throw nb::index_error("the checkpoint has no vocabularies");
    const Preparation& preparation = *preparation_;
    const std::vector<std::string> values = data::read_values(preparation, feature);
    nb::list keys;
    nb::list ids;
    const auto add = [&](const std::string& key, std::size_t id) {
      keys.append(nb::bytes(key.data(), key.size()));
      ids.append(id);
    };
    for (std::size_t i = 0; i < values.size(); ++i) add(values[i], i + 1);
    if (preparation.input != Preparation::Input::kCsv ||
        std::ranges::none_of(values, [](const auto& each) { return !!data::whole_number(each); })) {
      return nb::make_tuple(keys, ids, Spelling::kExact);
    }

    const data::MissingMarks missing{.extra = preparation.missing};
    const std::size_t column = preparation.columns_of(ColumnKind::kCategorical).at(feature);
    const data::PreparedColumn& prepared = preparation.columns[column];
    const fs::path file = preparation.directory / data::vocabulary_file(feature);
    const data::CategoryEncoder encoder(prepared, data::Vocabulary::read(file, prepared), missing);
    std::set<std::string> added;
    for (const std::string& value : values) {
      std::optional<std::string> key = data::whole_number(value);
      if (!key) continue;
      while (!encoder.zeros_count() && key->size() > 1 && key->front() == '0') key->erase(0, 1);
      const auto id = static_cast<std::size_t>(encoder(*key));
      if (id != 0 && values[id - 1] != *key && added.insert(*key).second) add(*key, id);
    }
    return nb::make_tuple(keys, ids,
                          encoder.zeros_count() ? Spelling::kAnyFraction : Spelling::kAnyZeros);
  }

  /// The next values of an array.
  nb::bytes read(const std::string& name, std::size_t count) {
    std::vector<float> values(count);
    {
      const ReleasedGil released;
      weights_.at(name)->reader.read(values);
    }
    return nb::bytes(values.data(), std::span(values).size_bytes());
  }

  void verify_rest() {
    for (recommender::StoredArray& array : files_.arrays) array.reader.verify_rest();
  }

 private:
  recommender::CheckpointFiles files_;
  std::optional<Preparation> preparation_;
  /// By a name such as "dense/top_0_kernel".
  std::map<std::string, recommender::StoredArray*> weights_;
};

}  // namespace

void bind_checkpoint(nb::module_& module) {
  nb::enum_<Spelling>(module, "Spelling")
      .value("EXACT", Spelling::kExact)
      .value("ANY_FRACTION", Spelling::kAnyFraction)
      .value("ANY_ZEROS", Spelling::kAnyZeros);

  module.def("is_checkpoint", &recommender::is_checkpoint, "path"_a);

  using Self = const Checkpoint&;
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def(nb::init<const fs::path&, const std::optional<fs::path>&>(), "path"_a,
           "dataset"_a.none(), nb::call_guard<ReleasedGil>())
      .def_prop_ro("numerical_features",
                   [](Self self) { return self.architecture().numerical_features; })
      .def_prop_ro("bottom_layers", [](Self self) { return self.architecture().bottom.size(); })
      .def_prop_ro("top_layers", [](Self self) { return self.architecture().top.size(); })
      .def_prop_ro("cross_layers", [](Self self) { return self.architecture().cross_layers; })
      .def_prop_ro("is_dot",
                   [](Self self) {
                     return self.architecture().interaction == recommender::Interaction::kDot;
                   })
      .def_prop_ro("numerical_names", [](Self self) { return self.names(ColumnKind::kNumerical); })
      .def_prop_ro("categorical_names",
                   [](Self self) { return self.names(ColumnKind::kCategorical); })
      .def_prop_ro("note", &Checkpoint::note)
      .def_prop_ro("shapes", &Checkpoint::shapes)
      .def_prop_ro("preparation", &Checkpoint::describe_preparation)
      .def("vocabulary", &Checkpoint::vocabulary, "feature"_a)
      .def("read", &Checkpoint::read, "name"_a, "count"_a)
      .def("verify_rest", &Checkpoint::verify_rest, nb::call_guard<ReleasedGil>());
}

}  // namespace roundel::python
