#include "engine/shortcut.h"

#include <cstring>

namespace roundel {

bool Shortcut::begin(const Request& request, std::string& message) {
  for (const Operand& operand : request.operands) {
    if (operand.output == nullptr) return false;
  }
  if (!is_eager(request, membership_.size(), data_)) return false;
  // With no data in its announcement, a member that takes no shortcut runs a transfer for it, and
  // all members must run the same tasks.
  if (data_.bytes() == 0) return false;
  message.clear();
  announce(request, membership_.size(), &data_, message);
  return true;
}

bool Shortcut::finish(std::span<std::string> messages) {
  const std::string& own = messages[membership_.self];
  const std::size_t heading = own.size() - data_.bytes();
  for (std::size_t member = 0; member < messages.size(); ++member) {
    std::string& message = messages[member];
    if (message.size() != own.size() || std::memcmp(message.data(), own.data(), heading) != 0) {
      return false;
    }
    blocks_[member] = reinterpret_cast<std::byte*>(message.data() + heading);
  }
  data_.reduce({0, kMaxEagerBytes}, blocks_, membership_.self, /*share=*/false);
  return true;
}

}  // namespace roundel
