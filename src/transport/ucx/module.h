#pragma once

// What libroundel.so sees of the module that links UCX.

#include <string>
#include <vector>

#include "roundel/export.h"
#include "transport/point_to_point.h"

namespace roundel::ucx {

/// Its `close` waits, for a limited time, until the other ranks have what was sent to them.
class Network : public PointToPoint {
 public:
  [[nodiscard]] virtual std::string address() const = 0;
  /// Takes every rank's address, before any message. Connections are made as they are needed.
  virtual void introduce(const std::vector<std::string>& addresses) = 0;
};

}  // namespace roundel::ucx

/// The caller owns the result. Only if `verbose` may UCX print, which it does on standard output.
/// Throws Error.
extern "C" ROUNDEL_API roundel::ucx::Network* roundel_open_ucx(int rank, bool verbose);
