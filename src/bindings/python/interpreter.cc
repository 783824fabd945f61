#include "bindings/python/interpreter.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <tuple>

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "roundel/errors.h"

namespace nb = nanobind;

namespace roundel::python {
namespace {

/// Never destroyed, since an inspection may outlive the statics.
struct Gate {
  static Gate& get() {
    static auto* const kGate = new Gate;
    return *kGate;
  }

  /// Held during an inspection.
  std::mutex mutex;
  /// The process that may be inspected, or 0. A forked child must not touch the mutex, whose holder
  /// it may lack.
  std::atomic<pid_t> open_for = 0;
  std::atomic<int> unanswered_signal = 0;
};

class PythonInterpreter final : public Interpreter {
 public:
  explicit PythonInterpreter(int signal_pipe) : signal_pipe_(signal_pipe) {}

  Inspection inspect(std::span<const int> waiting) override {
    Gate& gate = Gate::get();
    const std::scoped_lock lock(gate.mutex);
    if (gate.open_for == 0) throw ShutdownError("this rank has shut down");
    const nb::gil_scoped_acquire gil;
    try {
      const nb::object found = nb::module_::import_("roundel._core.diagnosis")
                                   .attr("inspect")(std::vector(waiting.begin(), waiting.end()));
      Inspection inspection;
      std::tie(inspection.place, inspection.other_threads) =
          nb::cast<std::pair<std::string, std::vector<std::string>>>(found);
      return inspection;
    } catch (const nb::python_error& error) {
      throw Error(error.what());  // The original would need the GIL again when it is destroyed.
    }
  }

  // Python runs pending calls where it runs handlers, so one that has run proves that they could.
  int unanswered_signal() override {
    std::atomic<int>& unanswered = Gate::get().unanswered_signal;
    const auto answer = [](void* /*nothing*/) { return Gate::get().unanswered_signal = 0; };
    for (char number = 0; signal_pipe_ >= 0 && read(signal_pipe_, &number, 1) == 1;) {
      if ((number != SIGINT && number != SIGTERM) || unanswered.exchange(number) != 0) continue;
      if (Py_AddPendingCall(answer, nullptr) != 0) unanswered = 0;
    }
    return unanswered;
  }

  void run_signal_handlers() override {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }

 private:
  int signal_pipe_;
};

}  // namespace

std::shared_ptr<Interpreter> open_interpreter(bool watch_signals) {
  int signal_pipe = -1;
  if (watch_signals) {
    const nb::gil_scoped_acquire gil;
    signal_pipe =
        nb::cast<int>(nb::module_::import_("roundel._core.diagnosis").attr("signal_pipe")());
  }
  Gate::get().open_for = getpid();
  return std::make_shared<PythonInterpreter>(signal_pipe);
}

void close_interpreter() {
  Gate& gate = Gate::get();
  if (gate.open_for.exchange(0) != getpid()) return;
  const std::scoped_lock last_inspection_is_over(gate.mutex);
}

}  // namespace roundel::python
