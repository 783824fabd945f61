#pragma once

// Text is parsed once, by all threads, into a scratch file of blocks that are stored by column.
// Later steps each take one column from start to end. That keeps one vocabulary in the cache at a
// time, needs no locks, and makes results independent of the number of threads.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "data/prepare/workspace.h"
#include "data/table/chunks.h"
#include "os/file.h"

namespace roundel::data {

/// A chunk of text, parsed. What a column's bytes mean is up to the parser.
struct Block {
  std::size_t rows = 0;
  std::vector<std::string> columns;
};

struct SpoolInput {
  TextSource source;
  /// Called on several threads at once, with a block that may have been used before.
  std::function<void(const TextChunk&, Block&)> parse;
};

class Spool {
 public:
  /// Parses the chunks that no earlier run did.
  Spool(const Workspace& workspace, const std::vector<SpoolInput>& inputs);

  [[nodiscard]] std::size_t rows(std::size_t input) const;

  /// Calls `visit(rows, bytes)` on one column of each block of an input, in order. Threads may scan
  /// side by side.
  void scan(std::size_t input, std::size_t column,
            const std::function<void(std::size_t, std::string_view)>& visit) const;

 private:
  /// A record of the journal. Neither file is ever synced: the checksums show what survived.
  struct Entry {
    std::uint64_t offset = 0;
    std::uint32_t bytes = 0;
    std::uint32_t rows = 0;
    std::uint32_t input = 0;
    std::uint32_t chunk = 0;
    std::uint32_t is_last = 0;
    std::uint32_t block_checksum = 0;
    std::uint64_t checksum = 0;

    [[nodiscard]] std::uint64_t own_checksum() const;
  };
  class Filler;

  /// By input, then by chunk.
  std::vector<std::vector<Entry>> entries_;
  InputFile blocks_;
};

}  // namespace roundel::data
