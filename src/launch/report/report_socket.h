#pragma once

#include <optional>
#include <string>

#include "core/file_descriptor.h"
#include "core/report.h"

namespace roundel::launch {

inline constexpr const char* kReportSocketVariable = "ROUNDEL_REPORT_SOCKET";

/// Receives the reports of the ranks on this host. It has a random name in the abstract namespace,
/// which leaves nothing on any disk and cannot be reached over a network.
class ReportSocket {
 public:
  ReportSocket();

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int descriptor() const { return socket_.get(); }
  /// The next report that waits. What another user sent, and what is no report, is dropped.
  [[nodiscard]] std::optional<Report> take() const;

 private:
  std::string name_;
  FileDescriptor socket_;
};

}  // namespace roundel::launch
