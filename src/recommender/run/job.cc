#include "recommender/run/job.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <tuple>

#include <fmt/core.h>

#include "os/background_writer.h"
#include "roundel/errors.h"

namespace roundel::recommender {

int report_failure(const std::exception& error) {
  if (const auto* stopped = dynamic_cast<const Stopped*>(&error)) return stopped->status;
  std::ignore = write_all(STDERR_FILENO, fmt::format("roundel: {}\n", error.what()));
  return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
}

void agree(const Group& group, const std::function<void()>& body) {
  std::exception_ptr failure;
  try {
    body();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  std::array first{failure ? group.rank() : group.size()};
  group.allreduce({view(first)}, {.name = "agree", .op = ReduceOp::kMin});
  if (first[0] == group.size()) return;

  std::array status{0};
  if (first[0] == group.rank()) {
    try {
      std::rethrow_exception(failure);
    } catch (const std::exception& error) {
      status[0] = report_failure(error);
    }
  }
  // Nobody leaves before the message is out, since a launcher then stops the rest.
  group.allreduce({view(status)}, {.name = "agree.status", .op = ReduceOp::kMax});
  throw Stopped(status[0]);
}

std::string broadcast_text(const Group& group, std::string text) {
  std::array size{text.size()};
  group.broadcast({view(size)}, {.name = "text.size"});
  text.resize(size[0]);
  group.broadcast({view(text)}, {.name = "text"});
  return text;
}

std::vector<std::string> gather_text(const Group& group, const std::string& text) {
  const Result all = group.allgather({view(text)}, {.name = "texts"});
  const auto* next = static_cast<const char*>(all.outputs.front().data());
  std::vector<std::string> texts;
  for (const std::int64_t length : all.received_splits.front()) {
    texts.emplace_back(next, next + length);
    next += length;
  }
  return texts;
}

std::vector<double> sum_by_key(const Group& group, const std::vector<std::string>& keys,
                               double amount) {
  std::vector<std::size_t> hashes(keys.size());
  std::ranges::transform(keys, hashes.begin(), std::hash<std::string>());
  std::vector<double> amounts(keys.size(), amount);
  const Result all = group.allgather({view(hashes), view(amounts)}, {.name = "sum_by_key"});
  const auto all_hashes = all.outputs[0].values<std::size_t>();
  const auto all_amounts = all.outputs[1].values<double>();
  std::vector<double> sums(keys.size());
  for (std::size_t key = 0; key < keys.size(); ++key) {
    for (std::size_t i = 0; i < all_hashes.size(); ++i) {
      if (all_hashes[i] == hashes[key]) sums[key] += all_amounts[i];
    }
  }
  return sums;
}

}  // namespace roundel::recommender
