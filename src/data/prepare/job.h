#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string_view>

namespace roundel::data {

/// What every kind of preparation is told. Only `output` affects the result.
struct Job {
  std::filesystem::path output{};
  std::size_t threads = 1;
  /// How much text a thread parses at a time.
  std::size_t chunk_bytes = std::size_t{2} << 20;
  /// Receives lines for the user, on the calling thread.
  std::function<void(std::string_view)> report = [](std::string_view) {};
};

/// Calls `task(index, worker)` for each index below `count`, with `worker` below `threads`. After a
/// failure no task is started, and that of the lowest index is thrown.
void parallel_for(std::size_t threads, std::size_t count,
                  const std::function<void(std::size_t, std::size_t)>& task);

}  // namespace roundel::data
