#pragma once

// The part of XLA's foreign function interface that the handlers use, declared here so that one
// binary serves every JAX and TensorFlow. A test holds these layouts to the header in jaxlib.
// Structures that XLA allocates may go on past the last field named here.

#include <cstddef>
#include <cstdint>

namespace roundel::xla::abi {

/// The layouts below hold for the versions 0.1 to 0.4 of the interface.
inline constexpr int kMajorVersion = 0;
inline constexpr int kOldestMinorVersion = 1;
inline constexpr int kNewestMinorVersion = 4;

// NOLINTBEGIN(performance-enum-size): these are C enums.
enum class ExtensionType : int { kMetadata = 1 };
enum class Stage : int { kExecute = 3 };
enum class AttributeType : int { kArray = 1, kScalar = 3, kString = 4 };

enum class ErrorCode : int {
  kUnknown = 2,
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
};

enum class DataType : int {
  kBool = 1,
  kInt8 = 2,
  kInt16 = 3,
  kInt32 = 4,
  kInt64 = 5,
  kUint8 = 6,
  kUint16 = 7,
  kUint32 = 8,
  kUint64 = 9,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBfloat16 = 16,
  kToken = 17,
};
// NOLINTEND(performance-enum-size)

struct Extension {
  std::size_t struct_size;
  ExtensionType type;
  Extension* next;
};

/// What most structures begin with.
struct Header {
  std::size_t struct_size;
  Extension* extensions = nullptr;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Scalar {
  DataType type;
  const void* value;
};

struct Array {
  DataType type;
  std::size_t size;
  const void* data;
};

struct Buffer {
  Header header;
  DataType type;
  void* data;
  std::int64_t axes;
  const std::int64_t* lengths;
};

/// The operands or the results of a call. XLA has no kind of either but buffers.
struct Buffers {
  Header header;
  std::int64_t size;
  const int* kinds;
  const Buffer* const* items;
};

struct Attributes {
  Header header;
  std::int64_t size;
  const AttributeType* types;
  const Text* const* names;
  const void* const* values;
};

struct Api;
struct Error;

struct CallFrame {
  Header header;
  const Api* api;
  void* context;
  Stage stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

using Handler = Error*(CallFrame*);

struct NewError {
  Header header;
  const char* message;
  ErrorCode code;
};

struct ErrorDetails {
  Header header;
  Error* error;
  const char* message = nullptr;
  ErrorCode code = ErrorCode::kUnknown;  // Since 0.4.
};

struct SpentError {
  Header header;
  Error* error;
};

struct Registration {
  Header header;
  Text name;
  Text platform;
  Handler* instantiate = nullptr;
  Handler* prepare = nullptr;
  Handler* initialize = nullptr;
  Handler* execute;
  /// Before 0.4 the traits lie here. Both stay zero, which suits either layout.
  Handler* record = nullptr;
  std::uint32_t traits = 0;
};

struct StreamQuery {
  Header header;
  void* context;
  void* stream = nullptr;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error* (*create_error)(NewError*);
  void (*describe_error)(ErrorDetails*);
  void (*destroy_error)(SpentError*);
  Error* (*register_handler)(Registration*);
  Error* (*get_stream)(StreamQuery*);
};

}  // namespace roundel::xla::abi
