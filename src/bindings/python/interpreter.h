#pragma once

#include <memory>

#include "roundel/interpreter.h"

namespace roundel::python {

/// The running Python, as the engine's watchdog sees it. `signal_pipe` is the reading end of its
/// wakeup descriptor, or -1.
std::shared_ptr<Interpreter> open_interpreter(int signal_pipe);
/// After this no thread of the engine enters Python, which may then end. Call it without the GIL.
void close_interpreter();

}  // namespace roundel::python
