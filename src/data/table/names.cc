#include "data/table/names.h"

#include "core/text.h"

namespace roundel::data {
namespace {

bool is_upper(char letter) { return letter >= 'A' && letter <= 'Z'; }
bool is_lower(char letter) { return letter >= 'a' && letter <= 'z'; }
bool is_in_word(char letter) {
  return is_upper(letter) || is_lower(letter) || is_digit(letter) ||
         static_cast<unsigned char>(letter) >= 0x80;
}

}  // namespace

std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words;
  char previous = ' ';
  for (const char letter : name) {
    if (is_in_word(letter)) {
      if (!is_in_word(previous) || (is_upper(letter) && is_lower(previous))) words.emplace_back();
      words.back() += letter;
    }
    previous = letter;
  }
  for (std::string& word : words) word = lower_case(word);
  return words;
}

std::string key_of(std::string_view name) {
  std::string key;
  for (const std::string& word : words_of(name)) key += word;
  return key;
}

}  // namespace roundel::data
