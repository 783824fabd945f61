#include "cli/recommender/flags.h"

#include <fmt/core.h>

#include "recommender/model/architecture.h"
#include "recommender/run/blueprint.h"
#include "roundel/config.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

constexpr double kMaxCount = 2147483647;
constexpr double kMaxWidth = recommender::kMaxLayerWidth;

void check_together(const recommender::Settings& settings) {
  if (!settings.dataset_path && settings.dataset_type != "synthetic") {
    throw UsageError("--dataset_path is required, unless --dataset_type is synthetic");
  }
  if (!settings.dataset_path && recommender::synthetic_from_spec(settings)) {
    throw UsageError("--synthetic_dataset_use_feature_spec needs --dataset_path");
  }
  if (settings.mode == "eval" && !settings.restore_checkpoint_path) {
    throw UsageError(
        "--mode eval needs --restore_checkpoint_path, or it would score random weights");
  }
  if (!settings.training() && settings.max_steps == 0) {
    throw UsageError(fmt::format("--max_steps 0 leaves --mode {} nothing to do", settings.mode));
  }
  if (settings.beta1 == 1 || settings.beta2 == 1) {
    throw UsageError("--beta1 and --beta2 must be below 1");
  }
}

}  // namespace

TrainerFlags::TrainerFlags(const std::string& network)
    : flags_("roundel " + network,
             fmt::format("Train or evaluate {} on GPUs or CPUs, with tables sharded across ranks.\n"
                         "The defaults below are for a billion samples or more, and for synthetic "
                         "data. For less, the\n"
                         "widths, batch size, optimizer, rate, schedule and epochs that you leave "
                         "alone are chosen\n"
                         "from the data, and the run keeps the weights that do best on a share of "
                         "the train split.",
                         network == "dlrm" ? "DLRM" : "DCNv2")) {
  if (network == "dcnv2") {
    settings_.interaction = "cross";
    settings_.optimizer = "adam";
    settings_.learning_rate = 0.0001;
    settings_.warmup_steps = 100;
  }
  add_run_flags();
  add_data_flags();
  add_model_flags();
  add_machine_flags();
  add_tensorflow_flags();
}

void TrainerFlags::add_run_flags() {
  recommender::Settings& s = settings_;
  flags_.add("mode", &s.mode, "Train, score the test split, or measure latency")
      .one_of({"train", "eval", "inference"});
  flags_.add("seed", &s.seed,
             "Decides the initial weights, the order and synthetic data; random if unset");
  flags_.add("epochs", &s.epochs, "Passes over the train split, restored ones included")
      .within(0, kMaxCount);
  flags_.add("max_steps", &s.max_steps, "Limit on batches, restored ones included; -1 for none")
      .within(-1);
  flags_.add("evals_per_epoch", &s.evals_per_epoch, "Evaluations in each epoch; one ends every run")
      .within(0, kMaxCount);
  flags_.add("print_freq", &s.print_freq, "Steps between progress lines").within(1, 1e15);
  flags_.add("auc_thresholds", &s.auc_thresholds, "Thresholds of the AUC").within(2, 1e7);
  flags_.add("log_path", &s.log_path, "The JSON-lines log");
  flags_.add("predictions", &s.predictions, "File for the score of each test sample, one a line");
  flags_.add("save_checkpoint_path", &s.save_checkpoint_path, "Directory to save checkpoints in");
  flags_.add("checkpoint_freq", &s.checkpoint_freq, "Steps between saves; 0 saves only at the end")
      .within(0);
  flags_.add("restore_checkpoint_path", &s.restore_checkpoint_path, "Directory to restore from");
}

void TrainerFlags::add_data_flags() {
  recommender::Settings& s = settings_;
  flags_.add("dataset_path", &s.dataset_path, "Directory of the feature spec");
  flags_.add("feature_spec", &s.feature_spec, "The spec, relative to --dataset_path");
  flags_.add("dataset_type", &s.dataset_type, "Format of the data")
      .one_of({"tf_raw", "synthetic", "split_tfrecords"});
  flags_.add("batch_size", &s.batch_size, "Samples in a training step, over all ranks")
      .within(1, kMaxCount);
  flags_.add("valid_batch_size", &s.valid_batch_size, "The same for evaluation and inference")
      .within(1, kMaxCount);
  flags_.add("data_parallel_input", &s.data_parallel_input,
             "Each rank reads all features of its own samples, not its own features of all");
  flags_.add("synthetic_dataset_use_feature_spec", &s.synthetic_dataset_use_feature_spec,
             "Shape synthetic data by the spec; implied by --dataset_path without cardinalities");
  flags_
      .add("synthetic_dataset_train_batches", &s.synthetic_dataset_train_batches,
           "Batches in a synthetic epoch")
      .within(0, kMaxCount);
  flags_
      .add("synthetic_dataset_valid_batches", &s.synthetic_dataset_valid_batches,
           "Batches in the synthetic test split")
      .within(0, kMaxCount);
  flags_.add("synthetic_dataset_cardinalities", &s.synthetic_dataset_cardinalities,
             "Rows of each synthetic table");
  flags_.add("synthetic_dataset_hotness", &s.synthetic_dataset_hotness,
             "Ids in each sample, for all tables or for each");
  flags_.add("synthetic_dataset_alpha", &s.synthetic_dataset_alpha,
             "Exponent of the ids' power law, for all tables or for each; 0 is uniform");
  flags_.add("synthetic_dataset_num_numerical_features",
             &s.synthetic_dataset_num_numerical_features, "Numerical features of synthetic data");
}

void TrainerFlags::add_model_flags() {
  recommender::Settings& s = settings_;
  flags_.add("bottom_mlp_dims", &s.bottom_mlp_dims, "Widths of the bottom MLP")
      .within(1, kMaxWidth);
  flags_.add("top_mlp_dims", &s.top_mlp_dims, "Widths of the top MLP, ending in 1")
      .within(1, kMaxWidth);
  flags_.add("embedding_dim", &s.embedding_dim,
             "Width of all tables, a list of widths, or a file with a JSON array of them");
  flags_.add("interaction", &s.interaction, "How features are combined; the two dots are the same")
      .one_of({"dot_custom_cuda", "dot_tensorflow", "cross"});
  flags_.add("num_cross_layers", &s.num_cross_layers, "Layers of the cross network")
      .within(0, recommender::kMaxLayers);
  flags_.add("cross_layer_projection_dim", &s.cross_layer_projection_dim, "Rank of a cross layer")
      .within(1, kMaxWidth);
  flags_.add("embedding_zeros_initializer", &s.embedding_zeros_initializer, "Start tables at zero");
  flags_.add("embedding_trainable", &s.embedding_trainable, "Update the tables");
  flags_.add("optimizer", &s.optimizer, "Under Adam, a step updates only the rows that it uses")
      .one_of({"sgd", "adam"});
  flags_.add("learning_rate", &s.learning_rate, "Rate after the warm-up").within(0, 1e38);
  flags_.add("beta1", &s.beta1, "Decay of Adam's first moment").within(0, 1);
  flags_.add("beta2", &s.beta2, "Decay of Adam's second moment").within(0, 1);
  flags_.add("warmup_steps", &s.warmup_steps, "Steps of the linear warm-up").within(0);
  flags_.add("decay_start_step", &s.decay_start_step, "Start of the quadratic decay").within(0);
  flags_.add("decay_steps", &s.decay_steps, "Steps in which the rate decays to 0").within(0);
}

void TrainerFlags::add_machine_flags() {
  recommender::Settings& s = settings_;
  flags_.add("np", &ranks_, "Start this many ranks on this host").within(1, kMaxRanksPerHost);
  flags_.add("cpu", &s.cpu, "Compute on CPUs, even where there are GPUs");
  flags_
      .add("intra_op_parallelism", &s.intra_op_parallelism,
           "Threads of each rank; unset or 0 uses its share of the CPUs")
      .within(0, 4096);
  flags_.add("dist_strategy", &s.dist_strategy, "How tables are dealt to ranks")
      .one_of({"basic", "memory_balanced", "memory_optimized"});
  flags_
      .add("column_slice_threshold", &s.column_slice_threshold,
           "Tables of more elements are cut by columns; 0 for none")
      .within(0);
  flags_
      .add("row_slice_threshold", &s.row_slice_threshold,
           "Tables of at least so many elements are cut by rows; 0 for none")
      .within(0);
  flags_
      .add("data_parallel_threshold", &s.data_parallel_threshold,
           "Tables of at most so many elements are replicated")
      .within(0);
  flags_
      .add("cpu_offloading_threshold_gb", &s.cpu_offloading_threshold_gb,
           "Gigabytes of weights that a rank keeps on its GPU, and the rest in host memory; on "
           "CPUs, that it keeps in memory, and the rest in mapped files")
      .within(0, 1e9);
  flags_.add("offload_dir", &s.offload_dir, "Directory of those files");
  flags_.add("amp", &s.amp, "Multiply in bf16, on a GPU or CPU that has it");
  flags_.add("emulate_bf16", &s.emulate_bf16, "Round as --amp does, on any CPU and more slowly");
  flags_.add("profiler_start_step", &s.profiler_start_step, "Trace 100 steps from this one")
      .within(0);
  flags_.add("profiled_rank", &s.profiled_rank, "The rank to trace; 0 if there is only one")
      .within(0);
  flags_.add("profiler_dir", &s.profiler_dir, "Directory for trace.json");
  flags_.add("progress_terminal", &s.progress_terminal,
             "Terminal for the progress bar, where a launcher captures standard error");
}

void TrainerFlags::add_tensorflow_flags() {
  const std::string unused = "Accepted from scripts for TensorFlow; has no effect";
  flags_.add("concat_embedding", &tensorflow_.concat_embedding, unused);
  flags_.add("use_mde_embeddings", &tensorflow_.use_mde_embeddings, unused);
  flags_.add("xla", &tensorflow_.xla, unused);
  flags_.add("run_eagerly", &tensorflow_.run_eagerly, unused);
  flags_.add("tfdata_debug", &tensorflow_.tfdata_debug, unused);
  flags_.add("loss_scale", &tensorflow_.loss_scale, unused);
  flags_.add("inter_op_parallelism", &tensorflow_.inter_op_parallelism, unused);
}

bool TrainerFlags::parse(std::span<const std::string> arguments) {
  if (!flags_.parse(arguments)) return false;
  for (const Flag& flag : flags_.flags()) {
    if (flag.given()) settings_.given.insert(flag.name());
  }
  check_together(settings_);
  return true;
}

std::vector<recommender::LogEntry> TrainerFlags::parameters() const {
  std::vector<recommender::LogEntry> entries;
  for (const Flag& flag : flags_.flags()) entries.push_back({flag.name(), flag.value()});
  return entries;
}

}  // namespace roundel::cli
