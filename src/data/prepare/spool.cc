#include "data/prepare/spool.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "data/crc32c.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

/// A stored block starts with where each column begins, and where the last one ends.
void serialize(const Block& block, std::string& bytes) {
  bytes.assign(sizeof(std::uint32_t) * (block.columns.size() + 1), '\0');
  for (std::size_t i = 0; i <= block.columns.size(); ++i) {
    const auto begin = static_cast<std::uint32_t>(bytes.size());
    std::memcpy(&bytes[i * sizeof(begin)], &begin, sizeof(begin));
    if (i < block.columns.size()) bytes += block.columns[i];
  }
}

}  // namespace

std::uint64_t Spool::Entry::own_checksum() const {
  return crc32c({reinterpret_cast<const char*>(this), offsetof(Entry, checksum)});
}

class Spool::Filler {
 public:
  Filler(const Workspace& workspace, const std::vector<SpoolInput>& inputs)
      : job_(workspace.job()),
        inputs_(inputs),
        blocks_(workspace.scratch("blocks"), OutputFile::Mode::kKeep),
        journal_(workspace.scratch("journal"), OutputFile::Mode::kKeep),
        open_inputs_(inputs.size()) {
    recover(InputFile(workspace.scratch("journal")), InputFile(workspace.scratch("blocks")));
  }

  std::vector<std::vector<Entry>> run() {
    parallel_for(job_.threads, job_.threads, [this](std::size_t, std::size_t) { work(); });
    if (!errors_.empty()) std::rethrow_exception(errors_.begin()->second);
    std::vector<std::vector<Entry>> result(inputs_.size());
    for (const auto& [place, entry] : entries_) result[place.first].push_back(entry);
    return result;
  }

 private:
  /// An input and a chunk.
  using Place = std::pair<std::size_t, std::size_t>;

  struct OpenInput {
    std::mutex mutex;
    std::optional<ChunkReader> reader;
    std::atomic<bool> exhausted = false;
  };

  void recover(const InputFile& journal, const InputFile& blocks) {
    std::vector<Entry> entries(journal.size() / sizeof(Entry));
    journal.read_at(0, std::as_writable_bytes(std::span(entries)));
    journal_end_ = entries.size() * sizeof(Entry);
    std::vector<std::string> buffers(job_.threads);
    parallel_for(job_.threads, entries.size(), [&](std::size_t index, std::size_t worker) {
      const Entry& entry = entries[index];
      if (entry.checksum != entry.own_checksum() || entry.offset + entry.bytes > blocks.size())
        return;
      std::string& bytes = buffers[worker];
      bytes.resize(entry.bytes);
      blocks.read_at(entry.offset, std::as_writable_bytes(std::span(bytes)));
      if (crc32c(bytes) != entry.block_checksum) return;
      const std::scoped_lock lock(mutex_);
      entries_[{entry.input, entry.chunk}] = entry;
      blocks_end_ = std::max<std::uint64_t>(blocks_end_, entry.offset + entry.bytes);
    });

    std::vector<std::size_t> chunks(inputs_.size());
    std::size_t rows = 0;
    for (const auto& [place, entry] : entries_) {
      const bool has_no_gap = chunks[place.first]++ == place.second;
      open_inputs_[place.first].exhausted = has_no_gap && entry.is_last != 0;
      rows += entry.rows;
    }
    if (rows > 0) job_.report(fmt::format("{} rows were parsed already.", rows));
  }

  /// Prefers an input that no other thread is reading: one gzip file inflates on one core.
  std::optional<std::size_t> lock_an_input(std::unique_lock<std::mutex>& lock) {
    for (const bool wait : {false, true}) {
      for (std::size_t input = 0; input < open_inputs_.size() && !failed_; ++input) {
        OpenInput& open = open_inputs_[input];
        if (open.exhausted) continue;
        std::unique_lock attempt =
            wait ? std::unique_lock(open.mutex) : std::unique_lock(open.mutex, std::try_to_lock);
        if (!attempt.owns_lock() || open.exhausted || failed_) continue;
        lock = std::move(attempt);
        return input;
      }
    }
    return std::nullopt;
  }

  TextChunk read_chunk(std::size_t input, std::string& text) {
    OpenInput& open = open_inputs_[input];
    ChunkReader& reader =
        open.reader ? *open.reader : open.reader.emplace(inputs_[input].source, job_.chunk_bytes);
    const TextChunk chunk = reader.next(text);
    if (chunk.is_last) {
      open.exhausted = true;
      open.reader.reset();
    }
    return chunk;
  }

  void work() {
    std::string text;
    std::string bytes;
    Block block;
    while (true) {
      std::unique_lock<std::mutex> reading;
      const std::optional<std::size_t> input = lock_an_input(reading);
      if (!input) return;
      Place place{*input, SIZE_MAX};
      try {
        const TextChunk chunk = read_chunk(*input, text);
        reading.unlock();
        place.second = chunk.index;
        if (is_stored(place)) continue;
        inputs_[*input].parse(chunk, block);
        serialize(block, bytes);
        store(place, chunk.is_last, block.rows, bytes);
      } catch (...) {
        failed_ = true;
        const std::scoped_lock lock(mutex_);
        errors_.emplace(place, std::current_exception());
      }
    }
  }

  bool is_stored(Place place) {
    const std::scoped_lock lock(mutex_);
    return entries_.contains(place);
  }

  void store(Place place, bool is_last, std::size_t rows, std::string_view bytes) {
    Entry entry{.offset = blocks_end_.fetch_add(bytes.size()),
                .bytes = static_cast<std::uint32_t>(bytes.size()),
                .rows = static_cast<std::uint32_t>(rows),
                .input = static_cast<std::uint32_t>(place.first),
                .chunk = static_cast<std::uint32_t>(place.second),
                .is_last = is_last ? 1U : 0U,
                .block_checksum = crc32c(bytes)};
    entry.checksum = entry.own_checksum();
    blocks_.write_at(entry.offset, std::as_bytes(std::span(bytes)));
    const std::scoped_lock lock(mutex_);
    journal_.write_at(journal_end_, std::as_bytes(std::span(&entry, 1)));
    journal_end_ += sizeof(entry);
    entries_[place] = entry;
  }

  const Job& job_;
  const std::vector<SpoolInput>& inputs_;
  OutputFile blocks_;
  OutputFile journal_;
  std::vector<OpenInput> open_inputs_;
  std::atomic<std::uint64_t> blocks_end_ = 0;
  std::atomic<bool> failed_ = false;

  std::mutex mutex_;
  std::uint64_t journal_end_ = 0;
  std::map<Place, Entry> entries_;
  std::map<Place, std::exception_ptr> errors_;
};

Spool::Spool(const Workspace& workspace, const std::vector<SpoolInput>& inputs)
    : entries_(Filler(workspace, inputs).run()), blocks_(workspace.scratch("blocks")) {}

std::size_t Spool::rows(std::size_t input) const {
  std::size_t total = 0;
  for (const Entry& entry : entries_[input]) total += entry.rows;
  return total;
}

void Spool::scan(std::size_t input, std::size_t column,
                 const std::function<void(std::size_t, std::string_view)>& visit) const {
  std::string bytes;
  for (const Entry& entry : entries_[input]) {
    if (entry.rows == 0) continue;
    std::array<std::uint32_t, 2> bounds{};
    blocks_.read_at(entry.offset + column * sizeof(bounds[0]),
                    std::as_writable_bytes(std::span(bounds)));
    bytes.resize(bounds[1] - bounds[0]);
    blocks_.read_at(entry.offset + bounds[0], std::as_writable_bytes(std::span(bytes)));
    visit(entry.rows, bytes);
  }
}

}  // namespace roundel::data
