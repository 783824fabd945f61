#pragma once

#include <optional>

#include <CLI/CLI.hpp>

#include "cli/subcommands.h"

namespace roundel::cli {

/// The type name of an option whose value is arguments for another program. Unlike other values, it
/// may be empty or start with "--".
inline constexpr const char* kArgumentsType = "ARGS";
/// That of an option with two numbers, which it gets as one text with a blank between them.
inline constexpr const char* kRangeType = "LO HI";

/// Parses the flags at the front of `arguments` into `app`. Returns the rest untouched, from the
/// first positional argument or from after "--"; or nothing, if it has printed the help.
///
/// Flags may have underscores for hyphens, and a long one may have a single dash, as in "-np".
/// Throws UsageError.
std::optional<Arguments> parse_flags(CLI::App& app, Arguments arguments);

}  // namespace roundel::cli
