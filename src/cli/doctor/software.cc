#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "cli/doctor/checks.h"
#include "cli/inventory.h"
#include "core/config.h"
#include "launch/local/rank_environment.h"
#include "launch/process.h"
#include "roundel/errors.h"

namespace roundel::cli::doctor {
namespace {

using launch::Captured;

struct Framework {
  std::string_view title;
  const char* module;
  const char* adapter;
  /// An expression for a tensor of two ones.
  const char* ones;
  /// What brings it, after `pip install`.
  std::string_view package;
  /// The module whose `describe_route` says how its tensors travel.
  const char* routes = "";
};

constexpr std::array kFrameworks{
    Framework{"NumPy", "numpy", "roundel", "framework.ones(2)", "numpy"},
    Framework{"TensorFlow", "tensorflow", "roundel.tensorflow", "framework.ones(2)", "tensorflow",
              "roundel.tensorflow._devices"},
    Framework{"Keras", "keras", "roundel.keras", "[1.0, 1.0]", "keras", "roundel.keras._backend"},
    Framework{"PyTorch", "torch", "roundel.torch", "framework.ones(2)", "torch",
              "roundel.torch.staging"},
    Framework{"JAX", "jax", "roundel.jax", "framework.numpy.ones(2)", "jax optax",
              "roundel.jax._platforms"},
};

// Each runs in a process of its own, since a broken one may crash.
constexpr const char* kTryAdapter = R"(
import sys
sys.path[:] = filter(None, sys.path)
import importlib
framework = importlib.import_module(sys.argv[1])
print("roundel-imported", flush=True)
adapter = importlib.import_module(sys.argv[2])
adapter.init()
total = adapter.allreduce(eval(sys.argv[3]), op=adapter.Sum, prescale_factor=3.0)
if float(total[1]) != 3.0:
    sys.exit(f"an allreduce gave {total}, where 3 is right")
if sys.argv[4]:
    print("roundel-route", *importlib.import_module(sys.argv[4]).describe_route(), sep="\t")
)";
constexpr std::chrono::minutes kLongestImport{3};

void report_route(const Framework& framework, const Captured& answer, Findings& findings) {
  const std::string subject = fmt::format("{} GPU", framework.title);
  for (const std::string& line : split(answer.output, '\n')) {
    const Words fields = split(line, '\t');
    if (fields.size() < 2 || fields[0] != "roundel-route") continue;
    if (fields.size() == 2 || fields[2].empty()) return Findings::works(subject, fields[1]);
    return findings.warn(subject, fields[1], fields[2]);
  }
}

void report_framework(const Framework& framework, const std::string& version,
                      const Captured& answer, Findings& findings) {
  if (answer.status == 0) {
    Findings::works(framework.title,
                    fmt::format("{}; {} runs an allreduce", version, framework.adapter));
    return report_route(framework, answer, findings);
  }
  if (answer.output.find("roundel-imported") == std::string::npos) {
    return findings.fail(
        framework.title, fmt::format("{} cannot be imported: {}", version, failure_of(answer)),
        framework.title == "Keras"
            ? "set KERAS_BACKEND to a framework that works here: tensorflow, torch or jax"
            : fmt::format("`pip install --force-reinstall {}`, or uninstall it", framework.module));
  }
  findings.fail(framework.title,
                fmt::format("{}; {} fails: {}", version, framework.adapter, failure_of(answer)),
                fmt::format("install versions that fit, in this Python: `pip install -U {}`",
                            framework.package));
}

void check_frameworks(const Visit& visit, const Inventory& installed, Findings& findings) {
  const auto is_tried = [&](const Framework& framework) {
    return installed.contains(framework.module) &&
           (visit.loads_frameworks || framework.title == "NumPy");
  };
  std::vector<Words> commands;
  for (const Framework& framework : kFrameworks) {
    if (!is_tried(framework)) continue;
    commands.push_back({python_program(visit.environment), "-c", kTryAdapter, framework.module,
                        framework.adapter, framework.ones, framework.routes});
  }
  // A malformed setting has its own line. And a job may be using the GPU's memory.
  Environment::Variables variables = visit.environment.variables();
  std::erase_if(variables, [](const auto& entry) {
    const bool is_ours = entry.first.starts_with("ROUNDEL_") || entry.first.starts_with("HOROVOD_");
    return is_ours && entry.first != "ROUNDEL_CUDA_LIBRARY";
  });
  variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true";
  variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false";
  const auto answers = launch::capture_all(commands, Environment(variables), kLongestImport);

  auto answer = answers.begin();
  for (const Framework& framework : kFrameworks) {
    const auto version = installed.find(framework.module);
    if (version == installed.end()) {
      Findings::absent(framework.title,
                       fmt::format("not installed; `pip install {}`", framework.package));
    } else if (is_tried(framework)) {
      report_framework(framework, version->second, *answer++, findings);
    } else {
      Findings::absent(framework.title, version->second + "; not loaded");
    }
  }
}

void check_settings(const Visit& visit, Findings& findings) {
  try {
    const Config config = parse_config(visit.environment);
    if (config.idle_settings.empty()) return;
    findings.warn("Settings",
                  fmt::format("without effect: {}", fmt::join(config.idle_settings, ", ")),
                  "unset them");
  } catch (const UsageError& error) {
    findings.fail("Settings", error.what(), "correct or unset that variable");
  }
}

/// Whether the variable gives a path, which has turned out not to be that of `what`.
bool report_wrong_path(const Visit& visit, std::string_view variable, std::string_view what,
                       Findings& findings) {
  const auto setting = visit.environment.get(variable);
  if (!setting || setting->value == "none") return false;
  findings.fail("NCCL",
                fmt::format("{}={} cannot be opened as {}", variable, shown(setting->value), what),
                "correct or unset that variable");
  return true;
}

void check_recommender(const Visit& visit, Findings& findings) {
  const std::string program = launch::this_executable().replace_filename("roundel-recommender");
  const Captured answer = launch::capture({program, "gpu"}, visit.environment);
  if (answer.status != 0 || answer.output.empty()) {
    findings.fail("Recommenders", "cannot ask for their GPU: " + failure_of(answer),
                  "reinstall Roundel");
  } else if (answer.output.front() == '1') {
    Findings::works("Recommenders", "they use " + answer.output.substr(1));
  } else {
    Findings::absent("Recommenders", "they use the CPU: " + answer.output.substr(1));
  }
}

void check_gpu(const Visit& visit, const Inventory& installed, Findings& findings) {
  const std::string program = launch::this_executable().replace_filename(kExchangeProgram);
  const Captured answer = launch::capture({program, "gpu"}, visit.environment);
  const Words said = split_like_shell(answer.output);
  if (answer.status != 0 || said.size() != 2) {
    return findings.fail("NCCL", "cannot ask for it: " + failure_of(answer),
                         "reinstall Roundel, or correct ROUNDEL_NCCL_LIBRARY");
  }
  const bool has_driver = said[0] == "1";
  std::string version;
  if (const int number = whole_number(said[1]).value_or(0); number != 0) {
    version = fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
  } else if (const auto package = installed.find("nccl");
             package != installed.end() && package->second != "?" &&
             !visit.environment.get("ROUNDEL_NCCL_LIBRARY")) {
    version = package->second + ", from its Python package";
  }
  if (!has_driver && report_wrong_path(visit, "ROUNDEL_CUDA_LIBRARY",
                                       "a driver for CUDA 11.8 or later", findings)) {
    return;
  }
  if (version.empty() &&
      report_wrong_path(visit, "ROUNDEL_NCCL_LIBRARY", "NCCL 2.18 or later", findings)) {
    return;
  }
  if (!has_driver) {
    return Findings::absent("NCCL",
                            (version.empty() ? "none" : version) + "; there is no CUDA driver");
  }
  check_recommender(visit, findings);
  if (!has_sound_settings(visit)) return Findings::absent("NCCL", kNotTried);
  const GpuTransport transport = parse_config(visit.environment).gpu_transport;
  if (transport == GpuTransport::kHost) {
    return findings.warn("NCCL", "unused: ROUNDEL_GPU_TRANSPORT sends all through host memory",
                         "unset that variable");
  }
  const std::string_view users =
      transport == GpuTransport::kIpc ? "ranks on different hosts" : "ranks on different GPUs";
  if (version.empty()) {
    findings.warn("NCCL",
                  fmt::format("none of version 2.18 or later, so {} go through host memory", users),
                  "install NCCL, or set ROUNDEL_NCCL_LIBRARY to the path of libnccl.so.2");
  } else {
    Findings::works("NCCL", fmt::format("{}; {} use it", version, users));
  }
  check_shared_gpu(visit, findings);
}

}  // namespace

bool has_sound_settings(const Visit& visit) {
  try {
    parse_config(visit.environment);
    return true;
  } catch (const UsageError&) {
    return false;
  }
}

void check_software(const Visit& visit, Findings& findings) {
  Findings::works("Roundel",
                  fmt::format("{} at {}", ROUNDEL_VERSION, launch::this_executable().string()));
  check_settings(visit, findings);
  const Inventory installed = take_inventory(visit.environment);
  const std::string python = python_program(visit.environment);
  if (installed.empty()) {
    findings.warn("Python", fmt::format("cannot run {}; only the recommenders do without", python),
                  "start the doctor as `python -m roundel doctor`");
  } else {
    Findings::works("Python", fmt::format("{} at {}", installed.at("python"),
                                          launch::find_program(python, visit.environment)));
    check_frameworks(visit, installed, findings);
  }
  check_gpu(visit, installed, findings);
}

}  // namespace roundel::cli::doctor
