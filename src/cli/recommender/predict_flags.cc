#include "cli/recommender/predict_flags.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "data/refuse.h"
#include "roundel/config.h"

namespace roundel::cli {
namespace {

using data::refuse;

constexpr double kMaxRanks = 1 << 16;

constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kOtherNames{{
    {"--delimiter", "--separator"},
    {"--num_proc", "--np"},
    {"--hvd_start_timeout", "--start_timeout"},
    {"-d", "--distributed"},
    {"-f", "--framework"},
}};

/// Gives each flag its one name, and --header, which may stand alone, its value.
std::vector<std::string> respell(std::span<const std::string> arguments) {
  std::vector<std::string> result(arguments.begin(), arguments.end());
  for (std::size_t i = 0; i < result.size(); ++i) {
    std::string& argument = result[i];
    std::string name = argument.substr(0, argument.find('='));
    if (name.size() > 2) std::replace(name.begin() + 2, name.end(), '-', '_');
    for (const auto& [other, own] : kOtherNames) {
      if (name == other) argument.replace(0, name.size(), own);
    }
    if (argument.find('=') != std::string::npos) continue;
    const bool has_value = i + 1 < result.size() && !result[i + 1].starts_with('-');
    if (name == "--header" && !has_value) argument = "--header=yes";
    if (name == "--no_header" || name == "--noheader") argument = "--header=no";
  }
  return result;
}

}  // namespace

PredictFlags::PredictFlags()
    : flags_("roundel predict",
             "Write a recommender's score for each row of a table, in the order of the rows.\n"
             "The Python package's `roundel predict` also labels images and texts."),
      table_(flags_) {
  flags_.add("model_dir", &model_, "What `roundel dlrm` or `roundel dcnv2` saved.").required();
  flags_.add("input", &input_, "A table or Criteo's logs, with or without labels.").required();
  flags_.add("output", &output_, "CSV, or JSON Lines if it ends in .jsonl.").required();
  flags_.add("batch_size", &batch_size_, "Rows a rank scores at once.").within(1, 1 << 20);
  flags_.add("decimal", &decimal_, "The decimal mark of the input.")
      .one_of({"auto", "point", "comma"});
  flags_.add("missing", &missing_, "Marks of a missing value, besides those of training.");
  flags_.add("dataset_path", &dataset_,
             "The prepared data that trained the model, if its checkpoint has no vocabularies.");
  flags_.add("cpu", &cpu_, "Compute on CPUs, even where there are GPUs.");
  flags_
      .add("cpu_offloading_threshold_gb", &resident_gigabytes_,
           "The weights that a rank keeps on its GPU, or in memory; by default as in training.")
      .within(0, 1e9);
  flags_.add("offload_dir", &offload_directory_, "Where CPUs map the rest.");
  flags_.add("framework", &for_keras_, "For images and text only.");
  flags_.add("text_column", &for_keras_, "For images and text only.");
  add_rank_flags();
}

void PredictFlags::add_rank_flags() {
  flags_.add("np", &ranks_, "The number of ranks.").within(1, kMaxRanks);
  flags_.add("hostfile", &hostfile_, "The hosts; one host needs none.");
  flags_.add("nnodes", &hosts_, "Take the first N hosts.").within(1, kMaxRanks);
  flags_.add("nproc_per_node", &ranks_per_host_, "Ranks on each host.").within(1, kMaxRanksPerHost);
  flags_.add("distributed", &distributed_, "Implied by each of the four flags above.");
  flags_.add("use_horovod", &use_horovod_, "Roundel's launcher serves in either case.");
  flags_.add("start_timeout", &start_timeout_, "Seconds that ranks wait for each other to start.");
}

bool PredictFlags::parse(std::span<const std::string> arguments) {
  if (!flags_.parse(respell(arguments))) return false;
  for (const Flag& flag : flags_.flags()) {
    if (flag.given() && flag.value() == FlagValue(std::string())) {
      refuse("--{} must not be empty", flag.name());
    }
  }
  return true;
}

recommender::ScoringOptions PredictFlags::options() const {
  recommender::ScoringOptions options{.model = model_,
                                      .input = input_,
                                      .output = output_,
                                      .dataset = dataset_,
                                      .format = table_.format(),
                                      .missing = missing_,
                                      .batch_size = static_cast<std::size_t>(batch_size_),
                                      .cpu = cpu_,
                                      .cpu_offloading_threshold_gb = resident_gigabytes_,
                                      .offload_directory = offload_directory_};
  if (decimal_ != "auto") options.decimal = decimal_ == "point" ? '.' : ',';
  return options;
}

std::vector<std::string> PredictFlags::notes() const {
  std::vector<std::string> notes = flags_.warnings();
  if (use_horovod_) {
    notes.emplace_back(
        "--use_horovod has no effect: Roundel's launcher starts the ranks in either case");
  }
  return notes;
}

void PredictFlags::refuse_keras_flags() const {
  if (!for_keras_) return;
  refuse("{} is for a model of images or text, and {} is a recommender",
         flags_.given("framework") ? "--framework" : "--text-column", quote(model_));
}

std::vector<std::string> PredictFlags::launcher_flags() const {
  const bool has_shape = hosts_ || ranks_per_host_;
  if (!has_shape && !ranks_ && !hostfile_ && !distributed_) {
    if (start_timeout_) refuse("--start-timeout needs ranks to start: give -np");
    return {};
  }
  const std::int64_t hosts = hosts_.value_or(1);
  if (hosts > 1 && !hostfile_) refuse("--nnodes {} needs a --hostfile that names the hosts", hosts);
  const std::int64_t each =
      ranks_per_host_.value_or(std::max<std::int64_t>(1, ranks_.value_or(1) / hosts));
  const std::int64_t ranks = ranks_.value_or(hosts * each);
  if (has_shape && ranks != hosts * each) {
    refuse("-np {} is not --nnodes {} times --nproc_per_node {}", ranks, hosts, each);
  }
  std::vector<std::string> words{"-np", std::to_string(ranks)};
  if (hostfile_) words.push_back("--hostfile=" + *hostfile_);
  if (hostfile_ && (has_shape || ranks == 1)) {
    words.push_back(fmt::format("--nnodes={}", hosts));
    words.push_back(fmt::format("--nproc-per-node={}", each));
  }
  if (start_timeout_) words.push_back(fmt::format("--start-timeout={}", *start_timeout_));
  return words;
}

void PredictFlags::refuse_other_ranks(int size) const {
  for (const std::string_view name : {"hostfile", "nnodes", "nproc_per_node", "np"}) {
    if (size == 1 || !flags_.given(name) || (name == "np" && ranks_ == size)) continue;
    refuse("a launcher has started {} ranks, so leave out {}{}", size, name == "np" ? "-" : "--",
           name);
  }
}

}  // namespace roundel::cli
