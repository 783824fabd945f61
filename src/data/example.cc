#include "data/example.h"

#include <optional>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>

#include "data/refuse.h"

namespace roundel::data {
namespace {

using Number = protozero::pbf_tag_type;

// Field numbers.
constexpr Number kExampleFeatures = 1;
constexpr Number kFeaturesEntry = 1;
constexpr Number kEntryKey = 1;
constexpr Number kEntryValue = 2;
constexpr Number kFeatureBytesList = 1;
constexpr Number kBytesListValue = 1;
constexpr Number kTensorType = 1;
constexpr Number kTensorShape = 2;
constexpr Number kTensorContent = 4;
constexpr Number kTensorString = 8;
constexpr Number kShapeDimension = 2;
constexpr Number kDimensionSize = 1;

struct Field {
  std::uint64_t integer = 0;
  std::string_view bytes{};
};

/// Skips to the next field with this number.
std::optional<Field> take_next(protozero::pbf_reader& message, Number number) {
  try {
    if (!message.next(number)) return std::nullopt;
    if (message.has_wire_type(protozero::pbf_wire_type::varint))
      return Field{.integer = message.get_uint64()};
    if (message.has_wire_type(protozero::pbf_wire_type::length_delimited)) {
      const protozero::data_view bytes = message.get_view();
      return Field{.bytes = {bytes.data(), bytes.size()}};
    }
    message.skip();
    return Field();
  } catch (const protozero::end_of_buffer_exception&) {
    refuse("a field runs past the end of its message");
  } catch (const protozero::varint_too_long_exception&) {
    refuse("an integer is longer than 10 bytes");
  } catch (const protozero::exception&) {
    refuse("this is not a protocol buffer: a field has an invalid number or wire type");
  }
}

protozero::pbf_reader fields_of(std::string_view message) {
  return {message.data(), message.size()};
}

/// A field that may appear once. An absent one is empty and zero.
Field only(std::string_view message, Number number) {
  protozero::pbf_reader fields = fields_of(message);
  const Field field = take_next(fields, number).value_or(Field());
  if (take_next(fields, number)) refuse("a field that holds one value appears twice");
  return field;
}

/// Checks the type, and returns how many elements the shape calls for.
std::uint64_t count_elements(std::string_view tensor, TensorType type) {
  const std::uint64_t found = only(tensor, kTensorType).integer;
  if (found != static_cast<std::uint64_t>(type)) {
    refuse("the tensor has TensorFlow's data type {}, not {}", found, static_cast<int>(type));
  }
  protozero::pbf_reader shape = fields_of(only(tensor, kTensorShape).bytes);
  std::uint64_t count = 1;
  while (const std::optional<Field> dimension = take_next(shape, kShapeDimension)) {
    if (__builtin_mul_overflow(count, only(dimension->bytes, kDimensionSize).integer, &count)) {
      refuse("the tensor's shape is impossibly large");
    }
  }
  return count;
}

/// Leaves out a zero, as TensorFlow does.
std::string integer_field(Number number, std::uint64_t value) {
  std::string field;
  if (value != 0) protozero::pbf_writer(field).add_uint64(number, value);
  return field;
}

std::string bytes_field(Number number, std::string_view bytes) {
  std::string field;
  protozero::pbf_writer(field).add_bytes(number, bytes.data(), bytes.size());
  return field;
}

}  // namespace

std::string_view parse_example(std::string_view example, std::string_view key) {
  protozero::pbf_reader features = fields_of(only(example, kExampleFeatures).bytes);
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
  protozero::pbf_reader fields = fields_of(tensor);
  const std::optional<Field> first = take_next(fields, kTensorString);
  const std::optional<Field> second = take_next(fields, kTensorString);
  if (count != 2 || !first || !second || take_next(fields, kTensorString)) {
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
