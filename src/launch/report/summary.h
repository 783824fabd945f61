#pragma once

#include <map>
#include <span>
#include <string>

#include "core/report.h"
#include "os/words.h"

namespace roundel::launch {

/// Where the ranks' time went, for `--summary`.
class Summary {
 public:
  /// A rank that starts the engine several times reports each; they add up.
  void record(const Report& report);

  [[nodiscard]] bool is_empty() const { return times_.empty(); }
  /// A table with a row for each of `host_of_rank`, and a line that names the straggler.
  [[nodiscard]] Words lines(std::span<const std::string> host_of_rank) const;

 private:
  struct Times {
    double computing = 0;
    double waiting = 0;
    double transferring = 0;

    [[nodiscard]] double total() const { return computing + waiting + transferring; }
  };

  [[nodiscard]] std::string verdict(std::span<const std::string> host_of_rank) const;

  std::map<int, Times> times_;
};

}  // namespace roundel::launch
