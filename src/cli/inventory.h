#pragma once

// What a Python environment holds, as `--check-build` and the doctor ask of this host and of
// others.

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "core/environment.h"
#include "os/words.h"

namespace roundel::cli {

/// Versions by name: "python", "numpy", "tensorflow", "keras", "torch", "jax" and "nccl". What is
/// not installed is left out.
using Inventory = std::map<std::string, std::string, std::less<>>;

/// The interpreter that started this program, or else the one on PATH.
std::string python_program(const Environment& environment);

/// Imports no framework, which would take seconds.
Words inventory_command(const Environment& environment);
Inventory parse_inventory(std::string_view output);

/// This host's. Empty if it has no Python.
Inventory take_inventory(const Environment& environment);

}  // namespace roundel::cli
