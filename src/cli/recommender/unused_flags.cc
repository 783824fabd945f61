#include <initializer_list>
#include <set>
#include <string_view>

#include <fmt/core.h>

#include "cli/recommender/flags.h"
#include "recommender/checkpoint/checkpoint_store.h"
#include "recommender/run/blueprint.h"

namespace roundel::cli {

std::vector<std::string> TrainerFlags::notes() const {
  const recommender::Settings& s = settings_;
  std::vector<std::string> lines = flags_.warnings();
  std::set<std::string> unexplained = s.given;
  const auto unused_if = [&](bool condition, std::string_view reason,
                             std::initializer_list<const char*> names) {
    std::vector<std::string> found;
    for (const char* name : names) {
      if (condition && unexplained.erase(name) > 0) found.emplace_back(name);
    }
    if (found.empty()) return;
    std::string list;
    for (const std::string& name : found) list += (list.empty() ? "--" : ", --") + name;
    lines.push_back(
        fmt::format("{} {} no effect: {}", list, found.size() == 1 ? "has" : "have", reason));
  };

  unused_if(true, "there is no TensorFlow here",
            {"xla", "run_eagerly", "tfdata_debug", "inter_op_parallelism", "use_mde_embeddings"});
  unused_if(true, "bf16 has the range of float32", {"loss_scale"});
  unused_if(true, "all tables are looked up in one pass already", {"concat_embedding"});
  unused_if(!s.training(), fmt::format("--mode {} does not train", s.mode),
            {"epochs", "evals_per_epoch", "batch_size", "optimizer", "learning_rate", "beta1",
             "beta2", "warmup_steps", "decay_start_step", "decay_steps", "embedding_trainable",
             "save_checkpoint_path", "checkpoint_freq", "synthetic_dataset_train_batches"});
  unused_if(!s.save_checkpoint_path, "there is no --save_checkpoint_path", {"checkpoint_freq"});
  unused_if(!s.profiler_start_step, "there is no --profiler_start_step",
            {"profiled_rank", "profiler_dir"});

  const bool restoring = s.restore_checkpoint_path.has_value();
  const bool may_start_afresh =
      !restoring ||
      (s.training() && s.save_checkpoint_path &&
       recommender::same_directory(*s.restore_checkpoint_path, *s.save_checkpoint_path));
  unused_if(!may_start_afresh, "the tables are restored", {"embedding_zeros_initializer"});
  unused_if(!restoring && s.interaction != "cross", "the interaction is not cross",
            {"num_cross_layers", "cross_layer_projection_dim"});

  const bool synthetic = s.dataset_type == "synthetic";
  const bool from_spec = !synthetic || recommender::synthetic_from_spec(s);
  unused_if(!synthetic, "--dataset_type is not synthetic",
            {"synthetic_dataset_use_feature_spec", "synthetic_dataset_train_batches",
             "synthetic_dataset_valid_batches"});
  unused_if(from_spec, "the feature spec describes the data",
            {"synthetic_dataset_cardinalities", "synthetic_dataset_hotness",
             "synthetic_dataset_alpha", "synthetic_dataset_num_numerical_features"});
  unused_if(!from_spec, "flags describe the synthetic data", {"dataset_path", "feature_spec"});

  if (s.mode == "inference" && !restoring) {
    lines.emplace_back(
        "the weights are random without --restore_checkpoint_path: only the times mean anything");
  }
  return lines;
}

}  // namespace roundel::cli
