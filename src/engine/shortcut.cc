#include "engine/shortcut.h"

#include "engine/announcement.h"

namespace roundel {

bool Shortcut::begin(const Request& request, std::string& message) {
  if (!is_eager(request, membership_, data_)) return false;
  message.clear();
  heading_ = announce(request, membership_.size(), &data_, message);
  return true;
}

bool Shortcut::finish(const Request& request, std::span<const std::string> messages,
                      Result& result) {
  const std::string_view heading(messages[membership_.self].data(), heading_);
  for (std::size_t member = 0; member < messages.size(); ++member) {
    const std::string_view message = messages[member];
    if (!message.starts_with(heading)) return false;
    Reader rest(message.substr(heading_));
    details_[member] = rest.text();
    if (!rest.rest().empty()) return false;
  }
  if (!delivery_.is_complete(request, details_)) return false;
  try {
    delivery_.deliver(request, details_, result);
  } catch (...) {
    return false;  // The round will meet the same error, and keep it for the caller.
  }
  return true;
}

}  // namespace roundel
