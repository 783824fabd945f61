#include "recommender/checkpoint/npy.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "core/arithmetic.h"
#include "core/log.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

static_assert(std::endian::native == std::endian::little);

/// With version 1.0, the one that NumPy writes for any such array. Two bytes of length follow.
constexpr std::string_view kMagic{"\x93NUMPY\x01\x00", 8};
constexpr std::size_t kPreamble = kMagic.size() + 2;

/// The header's members, as Python literals without spaces.
std::array<std::string, 3> members_for(const ArrayShape& shape) {
  const std::string rest = shape.size() == 2 ? std::to_string(shape[1]) : "";
  return {"'descr':'<f4'", "'fortran_order':False", fmt::format("'shape':({},{})", shape[0], rest)};
}

bool is_finite(float value) { return std::isfinite(value); }

/// With no early exit, so that it is vectorized.
bool are_finite(std::span<const float> values) {
  unsigned faults = 0;
  for (const float value : values) faults |= is_finite(value) ? 0U : 1U;
  return faults == 0;
}

}  // namespace

NpyWriter::NpyWriter(const std::filesystem::path& folder, const std::string& name,
                     const ArrayShape& shape)
    : name_(std::filesystem::path(name).stem()), file_(folder, name) {
  const auto [type, order, extents] = members_for(shape);
  std::string header = fmt::format("{{{}, {}, {}}}", type, order, extents);
  // Some readers of the format look for the space that NumPy puts here.
  for (std::size_t at = 0; (at = header.find(':', at)) != std::string::npos;) {
    header.insert(++at, 1, ' ');
  }
  header.resize(round_up(kPreamble + header.size() + 1, 64) - kPreamble, ' ');
  header.back() = '\n';
  header = fmt::format("{}{}{}{}", kMagic, static_cast<char>(header.size() & 0xFF),
                       static_cast<char>(header.size() >> 8), header);
  file_.write(std::as_bytes(std::span(header)));
}

void NpyWriter::write(std::span<const float> values) {
  if (!are_finite(values)) {
    throw Error(fmt::format("{} is not finite (try a lower --learning_rate)", name_.string()));
  }
  file_.write(std::as_bytes(values));
}

NpyReader::NpyReader(CheckedReader file, const ArrayShape& shape) : file_(std::move(file)) {
  const auto take = [&](std::size_t bytes) {
    std::string text(bytes, '\0');
    file_.read(std::as_writable_bytes(std::span(text)));
    return text;
  };
  const std::string name = quote_path(file_.path());
  if (file_.size() < kPreamble || take(kMagic.size()) != kMagic) {
    throw UsageError(fmt::format("{} is not a .npy file of version 1", name));
  }
  const std::string length = take(2);
  std::string header =
      take(static_cast<unsigned char>(length[0]) + 256U * static_cast<unsigned char>(length[1]));
  std::erase_if(header, [](char letter) { return letter == ' ' || letter == '\n'; });
  for (const std::string& member : members_for(shape)) {
    if (header.find(member) != std::string::npos) continue;
    throw UsageError(fmt::format("{} must have {}, but its header is {}", name, member,
                                 quote(header.substr(0, 100))));
  }
  const std::uint64_t size =
      file_.offset() + shape[0] * (shape.size() == 2 ? shape[1] : 1) * sizeof(float);
  if (file_.size() != size) {
    throw UsageError(
        fmt::format("{} has {} bytes, where its header implies {}", name, file_.size(), size));
  }
}

void NpyReader::read(std::span<float> values) {
  const std::uint64_t offset = file_.offset();
  file_.read(std::as_writable_bytes(values));
  if (are_finite(values)) return;
  const auto bad = std::ranges::find_if_not(values, is_finite);
  throw UsageError(fmt::format("{} holds {} at byte {}", quote_path(file_.path()), *bad,
                               offset + static_cast<std::size_t>(bad - values.begin()) * 4));
}

void NpyReader::verify_rest() {
  std::vector<float> values;
  while (const std::size_t bytes = file_.next_piece()) {
    values.resize(bytes / sizeof(float));
    read(values);
  }
}

}  // namespace roundel::recommender
