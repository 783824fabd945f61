#include "data/example.h"

#include <optional>

#include "data/refuse.h"

namespace roundel::data {
namespace {

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

// Field numbers.
constexpr std::uint64_t kExampleFeatures = 1;
constexpr std::uint64_t kFeaturesEntry = 1;
constexpr std::uint64_t kEntryKey = 1;
constexpr std::uint64_t kEntryValue = 2;
constexpr std::uint64_t kFeatureBytesList = 1;
constexpr std::uint64_t kBytesListValue = 1;
constexpr std::uint64_t kTensorType = 1;
constexpr std::uint64_t kTensorShape = 2;
constexpr std::uint64_t kTensorContent = 4;
constexpr std::uint64_t kTensorString = 8;
constexpr std::uint64_t kShapeDimension = 2;
constexpr std::uint64_t kDimensionSize = 1;

struct Field {
  std::uint64_t number = 0;
  std::uint64_t integer = 0;
  std::string_view bytes{};
};

std::string_view take_bytes(std::string_view& message, std::uint64_t count) {
  if (count > message.size()) refuse("a field runs past the end of its message");
  const std::string_view bytes = message.substr(0, count);
  message.remove_prefix(count);
  return bytes;
}

std::uint64_t take_varint(std::string_view& message) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<unsigned char>(take_bytes(message, 1)[0]);
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  refuse("an integer is longer than 10 bytes");
}

Field take_field(std::string_view& message) {
  const std::uint64_t tag = take_varint(message);
  Field field{.number = tag >> 3};
  switch (tag & 7) {
    case kVarint:
      field.integer = take_varint(message);
      return field;
    case kBytes:
      field.bytes = take_bytes(message, take_varint(message));
      return field;
    case kFixed64:
    case kFixed32:
      take_bytes(message, (tag & 7) == kFixed64 ? 8 : 4);
      return field;
    default:
      refuse("this is not a protocol buffer: a field has wire type {}", tag & 7);
  }
}

/// Skips to the next field with this number.
std::optional<Field> take_next(std::string_view& message, std::uint64_t number) {
  while (!message.empty()) {
    const Field field = take_field(message);
    if (field.number == number) return field;
  }
  return std::nullopt;
}

/// A field that may appear once. An absent one is empty and zero.
Field only(std::string_view message, std::uint64_t number) {
  const Field field = take_next(message, number).value_or(Field());
  if (take_next(message, number)) refuse("a field that holds one value appears twice");
  return field;
}

/// Checks the type, and returns how many elements the shape calls for.
std::uint64_t count_elements(std::string_view tensor, TensorType type) {
  const std::uint64_t found = only(tensor, kTensorType).integer;
  if (found != static_cast<std::uint64_t>(type)) {
    refuse("the tensor has TensorFlow's data type {}, not {}", found, static_cast<int>(type));
  }
  std::string_view shape = only(tensor, kTensorShape).bytes;
  std::uint64_t count = 1;
  while (const std::optional<Field> dimension = take_next(shape, kShapeDimension)) {
    if (__builtin_mul_overflow(count, only(dimension->bytes, kDimensionSize).integer, &count)) {
      refuse("the tensor's shape is impossibly large");
    }
  }
  return count;
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

/// Leaves out a zero, as TensorFlow does.
std::string integer_field(std::uint64_t number, std::uint64_t value) {
  return value == 0 ? "" : varint(number << 3 | kVarint) + varint(value);
}

std::string bytes_field(std::uint64_t number, std::string_view bytes) {
  return (varint(number << 3 | kBytes) + varint(bytes.size())).append(bytes);
}

}  // namespace

std::string_view parse_example(std::string_view example, std::string_view key) {
  std::string_view features = only(example, kExampleFeatures).bytes;
  while (const std::optional<Field> entry = take_next(features, kFeaturesEntry)) {
    if (only(entry->bytes, kEntryKey).bytes != key) continue;
    const std::string_view feature = only(entry->bytes, kEntryValue).bytes;
    const std::string_view value =
        only(only(feature, kFeatureBytesList).bytes, kBytesListValue).bytes;
    if (value.empty()) refuse("the feature {} is not a serialized tensor", excerpt(key));
    return value;
  }
  refuse("the example has no feature {}", excerpt(key));
}

std::string_view parse_tensor(std::string_view tensor, TensorType type) {
  const std::uint64_t count = count_elements(tensor, type);
  const std::string_view content = only(tensor, kTensorContent).bytes;
  std::size_t element_bytes = 1;
  if (type == TensorType::kHalf) element_bytes = 2;
  if (type == TensorType::kInt32) element_bytes = 4;
  if (content.size() % element_bytes != 0 || content.size() / element_bytes != count) {
    refuse("the tensor's shape has {} elements, but its content has {} bytes", count,
           content.size());
  }
  return content;
}

std::array<std::string_view, 2> parse_string_pair(std::string_view tensor) {
  const std::uint64_t count = count_elements(tensor, TensorType::kString);
  const std::optional<Field> first = take_next(tensor, kTensorString);
  const std::optional<Field> second = take_next(tensor, kTensorString);
  if (count != 2 || !first || !second || take_next(tensor, kTensorString)) {
    refuse("a multi-hot tensor must hold two strings: the ids and the offsets");
  }
  return {first->bytes, second->bytes};
}

std::string format_example(std::string_view key, std::string_view value) {
  const std::string feature = bytes_field(kFeatureBytesList, bytes_field(kBytesListValue, value));
  const std::string entry = bytes_field(kEntryKey, key) + bytes_field(kEntryValue, feature);
  return bytes_field(kExampleFeatures, bytes_field(kFeaturesEntry, entry));
}

std::string format_tensor(TensorType type, std::initializer_list<std::size_t> shape,
                          std::string_view elements) {
  std::string dimensions;
  for (const std::size_t size : shape) {
    dimensions += bytes_field(kShapeDimension, integer_field(kDimensionSize, size));
  }
  return integer_field(kTensorType, static_cast<std::uint64_t>(type)) +
         bytes_field(kTensorShape, dimensions) +
         (elements.empty() ? "" : bytes_field(kTensorContent, elements));
}

std::string format_string_pair(std::string_view first, std::string_view second) {
  return format_tensor(TensorType::kString, {2}, "") + bytes_field(kTensorString, first) +
         bytes_field(kTensorString, second);
}

}  // namespace roundel::data
