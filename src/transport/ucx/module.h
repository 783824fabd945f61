#pragma once

// What libroundel.so sees of the module that links UCX.

#include <map>
#include <string>
#include <vector>

#include "roundel/export.h"
#include "transport/point_to_point.h"

namespace roundel::ucx {

struct Options {
  int rank = 0;
  /// UCX's settings, without their prefix. They override its variables.
  std::map<std::string, std::string> settings;
  /// Whether UCX may print, which it does on standard output.
  bool verbose = false;
};

/// Its `close` waits, for a limited time, until the other ranks have what was sent to them.
class Network : public PointToPoint {
 public:
  [[nodiscard]] virtual std::string address() const = 0;
  /// Takes every rank's address, before any message. Connections are made as they are needed.
  virtual void introduce(const std::vector<std::string>& addresses) = 0;
};

}  // namespace roundel::ucx

/// The caller owns the result. Throws Error.
extern "C" ROUNDEL_API roundel::ucx::Network* roundel_open_ucx(
    const roundel::ucx::Options& options);
