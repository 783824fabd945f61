#pragma once

// The little of Protocol Buffers that TFRecords of batches need: a tf.train.Example that holds one
// serialized tensor. Parsers throw UsageError with the cause alone; their results point into the
// input.

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace roundel::data {

/// TensorFlow's numbers.
enum class TensorType : std::uint8_t { kInt32 = 3, kInt8 = 6, kString = 7, kHalf = 19 };

/// The bytes that an Example holds under `key`.
std::string_view parse_example(std::string_view example, std::string_view key);
/// The elements of a numeric tensor, in row-major order.
std::string_view parse_tensor(std::string_view tensor, TensorType type);
/// The items of a string tensor of two.
std::array<std::string_view, 2> parse_string_pair(std::string_view tensor);

std::string format_example(std::string_view key, std::string_view value);
std::string format_tensor(TensorType type, std::initializer_list<std::size_t> shape,
                          std::string_view elements);
std::string format_string_pair(std::string_view first, std::string_view second);

}  // namespace roundel::data
