#include "os/words.h"

#include <random>

#include <gtest/gtest.h>

#include "launch/capture.h"
#include "launch/mpirun/frames.h"
#include "launch/mpirun/remote_rank.h"

namespace roundel::launch {
namespace {

Words random_words(int count) {
  constexpr std::string_view kLetters = "a4 \t\n\r'\"\\$`%+~-:=*#\xff";
  std::mt19937 random(1);
  Words words(count);
  for (std::string& word : words) {
    word.resize(random() % 6);
    for (char& letter : word) letter = kLetters[random() % kLetters.size()];
  }
  return words;
}

TEST(ShellLine, ARealShellRecoversTheWords) {
  const Words words = random_words(500);
  const Captured printed =
      capture({"/bin/sh", "-c", R"(printf '%s\0' )" + shell_line(words)}, Environment());
  Words recovered = split(printed.output, '\0');
  recovered.pop_back();
  EXPECT_EQ(recovered, words);
  EXPECT_EQ(split_like_shell(shell_line(words)), words);
}

TEST(SplitLikeShell, ExpandsNothing) {
  EXPECT_EQ(split_like_shell(R"( -x "A=$b \"c\d" '' e\ f )"),
            (Words{"-x", R"(A=$b "c\d)", "", "e f"}));
}

TEST(RemoteRank, SurvivesItsCommandLine) {
  const RemoteRank rank{random_words(500), "/a b", {3, 1}, {"e", "f"}, Binding::kNone, 2, true};
  const Words words = command_for(rank, "rank");
  for (const std::string& word : std::span(words).subspan(1)) {
    EXPECT_EQ(word.find_first_of(" \t\n\r'\"\\$`*#"), std::string::npos) << word;
    EXPECT_EQ(word.find_first_not_of("-:"), 0) << word;
  }
  EXPECT_EQ(parse_remote_rank(std::span(words).subspan(2)), rank);
}

TEST(Frames, CarryEveryByteInShortLines) {
  std::string sent;
  for (int i = 0; i < 20'000; ++i) sent += static_cast<char>(i < 5000 ? '\\' : i);
  std::string received;
  for (const std::string& line : encode_frames(12, FrameKind::kStderr, sent)) {
    EXPECT_LE(line.size(), kMaxFrameBytes);
    EXPECT_EQ(line.find('\n'), line.size() - 1);
    const Frame frame = decode_frame("[1,12]<stderr>:" + line).value_or(Frame());
    EXPECT_EQ(frame.rank, 12);
    received += frame.data;
  }
  EXPECT_EQ(received, sent);
  EXPECT_FALSE(decode_frame("@roundel-frame 1"));
  EXPECT_FALSE(decode_frame("mpirun: no such host\n"));
}

}  // namespace
}  // namespace roundel::launch
