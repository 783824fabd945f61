#include "engine/agreement.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace roundel {
namespace {

struct Property {
  std::string what;
  std::string value;

  bool operator==(const Property&) const = default;
};

std::string shape_text(const Shape& shape) {
  std::vector<std::string> lengths;
  lengths.reserve(shape.size());
  for (const std::int64_t length : shape) {
    lengths.push_back(length < 0 ? "any" : std::to_string(length));
  }
  return fmt::format("[{}]", fmt::join(lengths, ", "));
}

/// All that a signature holds, in words, the most telling first.
std::vector<Property> properties_of(const Request& request) {
  std::vector<Property> properties{
      {"the operation", std::string(to_string(request.collective))},
      {"the number of tensors", std::to_string(request.operands.size())},
      {"the reduce op", std::string(to_string(request.op))},
      {"the root", std::to_string(request.root)},
      {"the compression", std::string(to_string(request.compression))},
      {"the prescale factor", fmt::to_string(request.prescale)},
      {"the postscale factor", fmt::to_string(request.postscale)},
      {"skipping joined ranks", fmt::to_string(request.skip_joined)},
      {"whether the gradients are reduced", fmt::to_string(request.inputs_are_reduced)},
  };
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    const Operand& operand = request.operands[index];
    const std::string which =
        request.operands.size() > 1 ? fmt::format(" of tensor {}", index) : "";
    properties.push_back({"the dtype" + which, std::string(to_string(operand.dtype))});
    properties.push_back({"the device" + which, operand.memory == Memory::kHost
                                                    ? "the CPU"
                                                    : "a GPU or other accelerator"});
    properties.push_back({"the shape" + which, shape_text(operand.shape)});
    properties.push_back({"the splits" + which, shape_text(operand.splits)});
  }
  return properties;
}

std::string explain_difference(const Announcement& a, int rank_a, const Announcement& b,
                               int rank_b) {
  const std::vector<Property> of_a = properties_of(a.request());
  const std::vector<Property> of_b = properties_of(b.request());
  const auto [in_a, in_b] = std::ranges::mismatch(of_a, of_b);
  if (in_a == of_a.end() || in_b == of_b.end()) throw Error("a signature is malformed");
  return fmt::format("the ranks disagree on {}: rank {} has {}, rank {} has {}", in_a->what, rank_a,
                     in_a->value, rank_b, in_b->value);
}

bool runs_without(const Announcement& announcement, std::size_t joined) {
  const Collective collective = announcement.collective();
  if (collective == Collective::kAllreduce || collective == Collective::kBarrier) return true;
  const Request request = announcement.request();
  const auto owns_none = [joined](const Operand& operand) { return operand.splits[joined] == 0; };
  return collective == Collective::kOptimizerStep ? std::ranges::all_of(request.operands, owns_none)
                                                  : request.skip_joined;
}

}  // namespace

std::optional<std::string> find_disagreement(std::span<const Announcement> members,
                                             std::span<const int> ranks) {
  const Announcement& first = *std::ranges::find_if(members, &Announcement::present);
  const auto rank_of = [&](const Announcement& member) { return ranks[&member - members.data()]; };
  const auto because = [&](const std::string& reason) {
    return fmt::format("{}: {}", describe(first.collective(), first.name), reason);
  };

  for (const Announcement& member : members) {
    if (member.present() && member.declined()) {
      return because(
          fmt::format("rank {} could not take part: {}", rank_of(member), member.detail));
    }
  }
  for (const Announcement& member : members) {
    if (member.present() && member.signature != first.signature) {
      return because(explain_difference(first, rank_of(first), member, rank_of(member)));
    }
  }
  for (std::size_t member = 0; member < members.size(); ++member) {
    if (members[member].present() || runs_without(first, member)) continue;
    return because(
        fmt::format("rank {} has called join(), and stands in for allreduce only", ranks[member]));
  }
  return std::nullopt;
}

}  // namespace roundel
