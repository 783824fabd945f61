#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace roundel::recommender {

/// The flags, by their names, with DLRM's defaults. Each has been checked by itself.
struct Settings {
  std::string mode = "train";
  std::optional<std::int64_t> seed{};
  std::int64_t epochs = 1;
  std::int64_t evals_per_epoch = 1;
  std::int64_t max_steps = -1;
  double print_freq = 100;
  std::int64_t auc_thresholds = 8000;
  std::string log_path = "dlrm_tf_log.json";
  std::optional<std::string> predictions{};

  std::optional<std::string> save_checkpoint_path{};
  std::optional<std::string> restore_checkpoint_path{};
  std::int64_t checkpoint_freq = 5000;

  std::optional<std::string> dataset_path{};
  std::string feature_spec = "feature_spec.yaml";
  std::string dataset_type = "tf_raw";
  bool data_parallel_input = false;
  bool synthetic_dataset_use_feature_spec = false;
  std::int64_t synthetic_dataset_train_batches = 64008;
  std::int64_t synthetic_dataset_valid_batches = 1350;
  std::vector<std::int64_t> synthetic_dataset_cardinalities = std::vector<std::int64_t>(26, 1000);
  std::vector<std::int64_t> synthetic_dataset_hotness{20};
  std::vector<double> synthetic_dataset_alpha{0};
  std::int64_t synthetic_dataset_num_numerical_features = 13;

  bool embedding_zeros_initializer = false;
  bool embedding_trainable = true;
  std::string dist_strategy = "memory_balanced";
  std::int64_t column_slice_threshold = 5'000'000'000;
  std::int64_t row_slice_threshold = 10'000'000'000;
  std::optional<std::int64_t> data_parallel_threshold{};
  std::int64_t cpu_offloading_threshold_gb = 75;
  std::string offload_dir = ".";

  bool cpu = false;
  bool amp = false;
  bool emulate_bf16 = false;
  std::optional<std::int64_t> intra_op_parallelism{};
  std::optional<std::int64_t> profiler_start_step{};
  std::int64_t profiled_rank = 1;
  std::string profiler_dir = "logdir";
  std::optional<std::string> progress_terminal{};

  std::int64_t batch_size = 65536;
  std::int64_t valid_batch_size = 65536;
  std::vector<std::int64_t> bottom_mlp_dims{512, 256, 128};
  std::vector<std::int64_t> top_mlp_dims{1024, 1024, 512, 256, 1};
  std::string embedding_dim = "128";
  std::string interaction = "dot_custom_cuda";
  std::int64_t num_cross_layers = 3;
  std::int64_t cross_layer_projection_dim = 512;
  std::string optimizer = "sgd";
  double learning_rate = 24;
  double beta1 = 0.9;
  double beta2 = 0.999;
  std::int64_t warmup_steps = 8000;
  std::int64_t decay_start_step = 48000;
  std::int64_t decay_steps = 24000;

  /// The names of those that the user gave.
  std::set<std::string> given{};

  [[nodiscard]] bool training() const { return mode == "train"; }
};

}  // namespace roundel::recommender
