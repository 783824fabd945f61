#pragma once

/// Marks what libroundel.so exports. Everything else in it is hidden.
#define ROUNDEL_API __attribute__((visibility("default")))
