// The names of the public enumerations, as messages and the Python layer spell them.

#include <algorithm>
#include <array>

#include "roundel/dtype.h"
#include "roundel/request.h"

namespace roundel {
namespace {

constexpr std::array<std::string_view, kDTypeCount> kDTypeNames{
    "bool",   "uint8", "int8",    "uint16",   "int16",   "uint32", "int32",
    "uint64", "int64", "float16", "bfloat16", "float32", "float64"};
constexpr std::array<std::string_view, 10> kCollectiveNames{
    "allreduce",      "allgather", "broadcast", "alltoall", "reducescatter",
    "optimizer step", "send",      "receive",   "barrier",  "join"};
constexpr std::array<std::string_view, 9> kReduceOpNames{
    "Average", "Sum", "Adasum", "Min", "Max", "Product", "BitwiseAnd", "BitwiseOr", "BitwiseXor"};
constexpr std::array<std::string_view, 3> kCompressionNames{"none", "fp16", "bf16"};

template <typename Names, typename Enum>
std::string_view look_up(const Names& names, Enum value) {
  const auto index = static_cast<std::size_t>(value);
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

std::string_view to_string(DType dtype) { return look_up(kDTypeNames, dtype); }
std::string_view to_string(Collective collective) { return look_up(kCollectiveNames, collective); }
std::string_view to_string(ReduceOp op) { return look_up(kReduceOpNames, op); }
std::string_view to_string(Compression compression) {
  return look_up(kCompressionNames, compression);
}

std::optional<DType> parse_dtype(std::string_view name) {
  const auto* found = std::ranges::find(kDTypeNames, name);
  if (found == kDTypeNames.end()) return std::nullopt;
  return static_cast<DType>(found - kDTypeNames.begin());
}

}  // namespace roundel
