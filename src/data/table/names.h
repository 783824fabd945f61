#pragma once

// The names of columns, as people spell them.

#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

/// In lower case. "movieId", "movie_id" and "Movie ID" all have the words "movie" and "id".
std::vector<std::string> words_of(std::string_view name);
/// What those spellings share: their words, joined.
std::string key_of(std::string_view name);

}  // namespace roundel::data
