#include "data/table/chunks.h"

#include <algorithm>
#include <span>
#include <utility>

#include "data/refuse.h"
#include "os/file.h"

namespace roundel::data {

std::size_t cut_at_last_line(std::string_view text) { return text.rfind('\n') + 1; }

ChunkReader::ChunkReader(TextSource source, std::size_t chunk_bytes)
    : source_(std::move(source)),
      // InputFile refuses a pipe, which could not be read again, without waiting for its writer.
      input_(InputFile(source_.path).path(), source_.encoding, kNameTheEncoding),
      chunk_bytes_(chunk_bytes) {}

TextChunk ChunkReader::next(std::string& buffer) {
  TextChunk chunk{.index = index_++};
  std::size_t size = rest_.size();
  if (buffer.size() < size) buffer.resize(size);
  rest_.copy(buffer.data(), size);
  std::size_t begin = 0;
  std::size_t whole = 0;
  while (whole == 0 && !chunk.is_last) {
    const std::size_t pending = size - begin;
    if (pending > kMaxRecordBytes) {
      refuse("{}, line {}: the row is longer than the limit of {} MiB", quote_path(source_.path),
             line_, kMaxRecordBytes >> 20);
    }
    const std::size_t wanted =
        std::max(chunk_bytes_, std::min(pending, kMaxRecordBytes + 1 - pending));
    if (buffer.size() < size + wanted) buffer.resize(size + wanted + 4096);
    const std::size_t count = input_.read(std::span(buffer).subspan(size, wanted));
    size += count;
    chunk.is_last = count < wanted;
    const std::string_view text(buffer.data(), size);
    for (; line_ < source_.first_line && text.find('\n', begin) < size; ++line_) {
      begin = text.find('\n', begin) + 1;
    }
    if (line_ < source_.first_line && chunk.is_last) begin = size;
    if (line_ < source_.first_line) continue;
    whole = chunk.is_last ? size - begin : source_.cut(text.substr(begin));
  }
  rest_.assign(buffer, begin + whole, size - begin - whole);
  chunk.text = std::string_view(buffer).substr(begin, whole);
  chunk.first_line = line_;
  chunk.lines = count_line_breaks(chunk.text) + 1;
  line_ += chunk.lines - 1;
  return chunk;
}

}  // namespace roundel::data
