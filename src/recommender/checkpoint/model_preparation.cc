#include "recommender/checkpoint/model_preparation.h"

#include <algorithm>
#include <utility>

#include "data/refuse.h"
#include "os/file.h"

namespace roundel::recommender {
namespace {

using data::ColumnKind;
using data::Preparation;

bool has_shape(const Preparation& preparation, const Architecture& architecture) {
  const auto fits = [&](std::size_t column, const embedding::TableShape& table) {
    return std::cmp_equal(preparation.columns[column].vocabulary.values + 1, table.rows);
  };
  return preparation.columns_of(ColumnKind::kNumerical).size() == architecture.numerical_features &&
         std::ranges::equal(preparation.columns_of(ColumnKind::kCategorical), architecture.tables,
                            fits);
}

}  // namespace

std::optional<Preparation> preparation_for(const Architecture& architecture, const Preparation* own,
                                           const std::optional<std::filesystem::path>& dataset) {
  if (!dataset && own == nullptr) return std::nullopt;
  const Preparation named = dataset ? data::load_preparation(*dataset) : *own;
  if (const auto difference = own != nullptr ? own->difference(named) : std::nullopt) {
    data::refuse(
        "the model was not trained on --dataset-path, in which {}; leave the flag out, since the "
        "checkpoint has its own vocabularies",
        *difference);
  }
  if (!has_shape(named, architecture)) {
    data::refuse("the model was not trained on {}, which has other numbers of features or ids",
                 quote_path(named.directory));
  }
  return own != nullptr ? *own : named;
}

}  // namespace roundel::recommender
