#include "core/environment.h"

#include <unistd.h>

namespace roundel {

Environment Environment::of_this_process() {
  Variables variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text(*entry);
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) {
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return Environment(std::move(variables));
}

std::optional<Environment::Setting> Environment::get(std::string_view variable) const {
  const auto found = variables_.find(variable);
  if (found == variables_.end() || found->second.empty()) return std::nullopt;
  return Setting{found->first, found->second};
}

std::optional<Environment::Setting> Environment::setting(std::string_view suffix) const {
  if (auto ours = get(std::string("ROUNDEL_").append(suffix))) return ours;
  return get(std::string("HOROVOD_").append(suffix));
}

}  // namespace roundel
