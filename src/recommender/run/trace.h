#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <vector>

#include "os/file.h"
#include "recommender/run/console.h"

namespace roundel::recommender {

/// The phases of some consecutive steps, as a Chrome trace. By default it records nothing.
class Trace {
 public:
  static constexpr std::size_t kSteps = 100;

  /// Creates the folder now, so that a bad path is found before training.
  void enable(const std::filesystem::path& file, int rank, std::size_t first_step);

  void begin_step(std::size_t step);
  [[nodiscard]] bool is_recording() const { return recording_; }
  /// Ends a phase, which began where the last one ended. `name` is a literal.
  void mark(const char* name);
  void end_step();

  /// Writes the file unless that is done. Returns false if tracing is on and no step was traced.
  bool finish();

 private:
  struct Span {
    const char* name;
    std::size_t step;
    Clock::time_point begin;
    Clock::time_point end;
  };

  std::optional<AtomicFile> file_;
  int rank_ = 0;
  std::size_t first_step_ = 0;
  std::size_t step_ = 0;
  std::size_t steps_recorded_ = 0;
  bool recording_ = false;
  Clock::time_point step_began_;
  Clock::time_point phase_began_;
  std::vector<Span> spans_;
};

}  // namespace roundel::recommender
