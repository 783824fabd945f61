#include "engine/announcement.h"

#include <algorithm>
#include <bit>
#include <chrono>

#include "core/arithmetic.h"
#include "core/log.h"
#include "engine/operands.h"

namespace roundel {
namespace {

// A signature's first byte is the collective, plus these. An operand's dtype takes the second too.
constexpr int kDeclinedFlag = 0x40;
constexpr int kDeviceFlag = 0x20;

bool is_on_device(const Operand& operand) { return operand.memory != Memory::kHost; }

template <typename Enum>
void put_flagged(std::string& message, Enum value, bool on_device) {
  put_number(message, static_cast<int>(value) | (on_device ? kDeviceFlag : 0));
}

int gpu_of(const Request& request) {
  const auto on_gpu = std::ranges::count(request.operands, Memory::kCuda, &Operand::memory);
  if (!request.cuda || on_gpu == 0) return Announcement::kNoGpu;
  return on_gpu == std::ssize(request.operands) ? request.cuda->device : Announcement::kPartlyOnGpu;
}

void put_list(std::string& message, std::span<const std::int64_t> numbers) {
  put_number(message, numbers.size());
  for (const std::int64_t number : numbers) put_number(message, number);
}

void read_list(Reader& message, std::vector<std::int64_t>& numbers) {
  for (std::size_t left = message.number(); left > 0; --left) {
    numbers.push_back(message.number<std::int64_t>());
  }
}

// The usual factor, 1, takes one byte.
constexpr auto kBitsOfOne = std::bit_cast<std::uint64_t>(1.0);

void put_factor(std::string& message, double factor) {
  put_number(message, std::bit_cast<std::uint64_t>(factor == 0.0 ? 0.0 : factor) ^ kBitsOfOne);
}

double read_factor(Reader& message) {
  return std::bit_cast<double>(message.number<std::uint64_t>() ^ kBitsOfOne);
}

void put_signature(const Request& request, std::string& signature) {
  const Collective collective = request.collective;
  put_flagged(signature, collective, std::ranges::any_of(request.operands, is_on_device));
  if (reduces(collective)) {
    put_number(signature, request.op);
    put_number(signature, request.compression);
    put_factor(signature, request.prescale);
    put_factor(signature, request.postscale);
  }
  if (collective == Collective::kBroadcast) put_number(signature, request.root);
  if (collective == Collective::kAllgather) put_number(signature, request.skip_joined);
  if (collective == Collective::kOptimizerStep) put_number(signature, request.inputs_are_reduced);
  for (const Operand& operand : request.operands) {
    put_flagged(signature, operand.dtype, is_on_device(operand));
    put_list(signature, std::span(operand.shape).subspan(has_uneven_rows(collective) ? 1 : 0));
    if (has_common_splits(collective)) put_list(signature, operand.splits);
  }
}

void put_detail(const Request& request, std::size_t members, std::string& detail) {
  switch (request.collective) {
    case Collective::kAllgather:
      for (const Operand& operand : request.operands) put_number(detail, operand.shape[0]);
      break;
    case Collective::kAlltoall:
      for (const Operand& operand : request.operands) {
        for (std::size_t member = 0; member < members; ++member) {
          put_number(detail, rows_for(operand, member, members));
        }
      }
      break;
    case Collective::kJoin:
      // The steady clocks of different hosts cannot be compared.
      put_number(detail, std::chrono::system_clock::now().time_since_epoch().count());
      break;
    default:
      break;
  }
  if (std::ranges::any_of(request.operands, is_on_device)) {
    detail.push_back(static_cast<char>(gpu_of(request) - Announcement::kPartlyOnGpu));
  }
}

}  // namespace

Announcement Announcement::read(Reader& message) {
  return {.signature = message.text(), .name = message.text(), .detail = message.text()};
}

Collective Announcement::collective() const {
  return static_cast<Collective>(signature[0] & ~(kDeclinedFlag | kDeviceFlag));
}

bool Announcement::declined() const { return (signature[0] & kDeclinedFlag) != 0; }

bool Announcement::on_device() const { return present() && (signature[0] & kDeviceFlag) != 0; }

int Announcement::gpu() const {
  return on_device() ? static_cast<std::uint8_t>(detail.back()) + kPartlyOnGpu : kNoGpu;
}

Request Announcement::request() const {
  Request request{.collective = collective(), .name = std::string(name)};
  Reader fields(signature.substr(1));
  if (reduces(request.collective)) {
    request.op = fields.number<ReduceOp>();
    request.compression = fields.number<Compression>();
    request.prescale = read_factor(fields);
    request.postscale = read_factor(fields);
  }
  if (request.collective == Collective::kBroadcast) request.root = fields.number<int>();
  if (request.collective == Collective::kAllgather) request.skip_joined = fields.number<bool>();
  if (request.collective == Collective::kOptimizerStep)
    request.inputs_are_reduced = fields.number<bool>();
  while (!fields.rest().empty()) {
    Operand& operand = request.operands.emplace_back();
    const int type = fields.number<int>();
    operand.dtype = static_cast<DType>(type & ~kDeviceFlag);
    if ((type & kDeviceFlag) != 0) operand.memory = Memory::kStaged;
    if (has_uneven_rows(request.collective)) operand.shape.push_back(-1);
    read_list(fields, operand.shape);
    if (has_common_splits(request.collective)) read_list(fields, operand.splits);
  }
  return request;
}

std::vector<Splits> rows_arriving(std::span<const Announcement> members, std::size_t operands,
                                  std::size_t receiver) {
  std::vector<Splits> rows(operands, Splits(members.size()));
  for (std::size_t sender = 0; sender < members.size(); ++sender) {
    if (!members[sender].present()) continue;
    const bool same_for_all = members[sender].collective() == Collective::kAllgather;
    Reader detail(members[sender].detail);
    for (Splits& of_operand : rows) {
      for (std::size_t to = 0; to < (same_for_all ? 1 : members.size()); ++to) {
        const auto sent = detail.number<std::int64_t>();
        if (same_for_all || to == receiver) of_operand[sender] = sent;
      }
    }
  }
  return rows;
}

std::size_t announce(const Request& request, std::size_t members, const Payload* eager_data,
                     std::string& message) {
  put_text_with(message, [&] { put_signature(request, message); });
  put_text(message, request.name);
  const std::size_t heading = message.size();
  put_text_with(message, [&] {
    put_detail(request, members, message);
    if (eager_data == nullptr) return;
    const std::size_t at = message.size();
    message.resize(at + eager_data->bytes());
    eager_data->pack({0, round_up(eager_data->bytes(), 8)},
                     reinterpret_cast<std::byte*>(message.data() + at));
  });
  return heading;
}

std::string announce_declined(Collective collective, std::string_view name,
                              std::string_view reason) {
  std::string message;
  put_text_with(message,
                [&] { put_number(message, static_cast<int>(collective) | kDeclinedFlag); });
  put_text(message, name);
  put_text(message, reason);
  return message;
}

std::string describe(Collective collective, std::string_view name) {
  std::string text(to_string(collective));
  return name.empty() ? text : text + " " + quote(name);
}

}  // namespace roundel
