#include "cli/data/like.h"

#include "data/refuse.h"
#include "os/file.h"
#include "recommender/checkpoint/checkpoint_files.h"
#include "recommender/checkpoint/checkpoint_store.h"

namespace roundel::cli {
namespace {

data::Preparation find_in(const std::filesystem::path& path) {
  const std::string name = quote_path(path);
  if (!std::filesystem::is_directory(path)) {
    data::refuse("--like: {} is not a directory; name a checkpoint or prepared data", name);
  }
  if (recommender::holds_no_save(path)) return data::load_preparation(path);
  const recommender::CheckpointFiles model(path);
  if (model.held_preparation) return *model.held_preparation;
  data::refuse(
      "--like: the checkpoint in {} has no vocabularies or statistics: it is of format version 1, "
      "or its data did not come from `roundel data csv` or `criteo`. If it did, name that data",
      name);
}

}  // namespace

data::Preparation load_like(const std::filesystem::path& path, data::Preparation::Input input) {
  data::Preparation preparation = find_in(path);
  if (preparation.input != input) {
    data::refuse("--like: {} is for input of another kind; use `roundel data {}`", quote_path(path),
                 preparation.command());
  }
  return preparation;
}

}  // namespace roundel::cli
