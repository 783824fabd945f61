#pragma once

#include <memory>

#include "roundel/interpreter.h"

namespace roundel::python {

/// The running Python, as the engine's watchdog sees it. With `watch_signals` it claims the
/// process's one wakeup descriptor, if that is free.
std::shared_ptr<Interpreter> open_interpreter(bool watch_signals);
/// After this no thread of the engine enters Python, which may then end. Call it without the GIL.
void close_interpreter();

}  // namespace roundel::python
