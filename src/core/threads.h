#pragma once

#include <functional>
#include <thread>

#include "roundel/errors.h"

namespace roundel {

/// The system refused a thread. Who starts many catches this, and adds the flag that sets how many.
class ThreadStartError : public Error {
 public:
  using Error::Error;
};

/// Starts a thread with a name of at most 15 characters. Throws ThreadStartError.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace roundel
