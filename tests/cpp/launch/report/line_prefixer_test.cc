#include "launch/report/line_prefixer.h"

#include <random>

#include <gtest/gtest.h>

namespace roundel::launch {
namespace {

/// The same job with the whole stream in view.
std::string reference(std::string text) {
  if (!text.empty() && text.back() != '\n') text += '\n';
  std::string lines;
  for (std::size_t start = 0; start < text.size();) {
    std::size_t end = text.find_first_of("\r\n", start);
    end += text.compare(end, 2, "\r\n") == 0 ? 2 : 1;
    lines.append(">").append(text, start, end - start);
    start = end;
  }
  return lines;
}

TEST(LinePrefixer, GivesTheSameLinesHoweverTheStreamIsCut) {
  constexpr std::string_view kAlphabet("ab\r\n\0\xff", 6);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  for (int trial = 0; trial < 5000; ++trial) {
    std::string text(random() % 24, ' ');
    for (char& byte : text) byte = kAlphabet[random() % kAlphabet.size()];
    LinePrefixer prefixer;
    std::string lines;
    for (std::size_t start = 0; start < text.size();) {
      const std::size_t count = 1 + random() % 5;
      const std::string more = prefixer.feed(text.substr(start, count), ">");
      ASSERT_TRUE(more.empty() || more.ends_with('\n') || more.ends_with('\r'));
      lines += more;
      start += count;
    }
    ASSERT_EQ(lines + prefixer.finish(">"), reference(text));
    ASSERT_EQ(prefixer.finish(">"), "");
  }
}

TEST(LinePrefixer, ShowsAProgressBarAtOnce) {
  LinePrefixer prefixer;
  EXPECT_EQ(prefixer.feed("10%\r", ">"), ">10%\r");
  EXPECT_EQ(prefixer.feed("20%\r", ">"), ">20%\r");
  EXPECT_EQ(prefixer.finish(">"), "\n");
}

TEST(LinePrefixer, KeepsCrLfTogether) {
  LinePrefixer prefixer;
  EXPECT_EQ(prefixer.feed("a\r\nb\r", ">"), ">a\r\n");
  EXPECT_EQ(prefixer.feed("\n", ">"), ">b\r\n");
}

TEST(LinePrefixer, BreaksOnlyLinesAboveTheLimit) {
  LinePrefixer prefixer(4);
  EXPECT_EQ(prefixer.feed("1234\n123456789", ">"), ">1234\n>1234\n>5678\n");
  EXPECT_EQ(prefixer.finish(">"), ">9\n");
}

}  // namespace
}  // namespace roundel::launch
