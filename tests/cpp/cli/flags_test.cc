#include <gtest/gtest.h>

#include "cli/arguments.h"
#include "data/support.h"

namespace roundel::cli {
namespace {

using Words = std::vector<std::string>;

struct Parsed {
  explicit Parsed(const Words& arguments) {
    flags.add("max_steps", &steps, "Steps.").within(-1);
    flags.add("seed", &seed, "Seed.");
    flags.add("rate", &rate, "Rate.");
    flags.add("amp", &amp, "Mixed precision.");
    flags.add("normal", &normal, "Begins with 'no'.");
    flags.add("mode", &mode, "Mode.").one_of({"train", "eval"});
    flags.add("path", &path, "Path.");
    flags.add("names", &names, "Names.");
    flags.add("dims", &dims, "Widths.").within(1);
    wants_help = !flags.parse(arguments);
  }

  FlagSet flags{"tool", "Does things."};
  std::int64_t steps = -1;
  std::optional<std::int64_t> seed;
  double rate = 24;
  bool amp = false;
  bool normal = true;
  std::string mode = "train";
  std::optional<std::string> path;
  Words names{"x"};
  std::vector<std::int64_t> dims{512, 256};
  bool wants_help = false;
};

TEST(Flags, TakeEverySpelling) {
  for (const Words& words : std::vector<Words>{{"--max_steps=16"},
                                               {"-max_steps", "16"},
                                               {"--max-steps", "0x10"},
                                               {"--max_steps=0o20", "--"},
                                               {"--max_steps=3", "--max_steps", "+1_6"}}) {
    EXPECT_EQ(Parsed(words).steps, 16) << words[0];
  }
  EXPECT_EQ(Parsed({"--path=--amp"}).path, "--amp");
  EXPECT_EQ(Parsed({"--path", "--other"}).path, "--other");
  EXPECT_EQ(Parsed({"--path=a-b=c"}).path, "a-b=c");
  EXPECT_EQ(Parsed({"--seed", "-5000000000"}).seed, -5000000000);
  EXPECT_EQ(Parsed({"--seed=010"}).seed, 10);
  EXPECT_EQ(Parsed({"--path", "--"}).path, "--");
  EXPECT_EQ(Parsed({"--names=[a]"}).names, Words{"[a]"});
  EXPECT_EQ(Parsed({"--names={}"}).names, Words{"{}"});
  EXPECT_EQ(Parsed({"--rate=1e-3"}).rate, 0.001);
  EXPECT_EQ(Parsed({"--names", R"( a ,"b,""c", )"}).names, (Words{"a", "b,\"c", ""}));
  EXPECT_TRUE(Parsed({"--names="}).names.empty());
  EXPECT_EQ(Parsed({"--dims=4, 2"}).dims, (std::vector<std::int64_t>{4, 2}));
}

TEST(Flags, TakeBooleansInAbslsWays) {
  for (const char* word : {"--amp", "-amp=T", "--amp=1", "--amp=tRuE"}) {
    EXPECT_TRUE(Parsed({word}).amp) << word;
  }
  for (const char* word : {"--nonormal", "--no-normal", "--normal=f", "--normal=0"}) {
    EXPECT_FALSE(Parsed({word}).normal) << word;
  }
  EXPECT_TRUE(Parsed({"--nonormal", "--normal"}).normal);
}

TEST(Flags, RefuseWithTheCause) {
  for (const auto& one : std::vector<std::pair<Words, std::string>>{
           {{"--amp", "False"}, "takes its value as --amp=false"},
           {{"--noamp=true"}, "--noamp takes no value"},
           {{"--amp=yes"}, "--amp must be true or false"},
           {{"stray"}, "unexpected argument 'stray'"},
           {{"--", "--amp"}, "unexpected argument '--amp'"},
           {{"--seed=5e9"}, "must be a 64-bit integer"},
           {{"--seed=9223372036854775808"}, "must be a 64-bit integer"},
           {{"--seed=+-1"}, "must be a 64-bit integer"},
           {{"--max_steps=-2"}, "must be at least -1"},
           {{"--dims=4,0"}, "must be at least 1"},
           {{"--rate=nan"}, "finite"},
           {{"--rate=1e999"}, "finite"},
           {{"--seed="}, "must be a 64-bit integer"},
           {{"--amp="}, "--amp must be true or false"},
           {{"--dims", "4", "2"}, "unexpected argument '2'"},
           {{"--mode=Train"}, "one of train, eval"},
           {{"--names=\"a"}, "never closed"},
           {{"--seed"}, "--seed needs a value"},
           {{"--path", "--amp"}, "--path needs a value"},
           {{"--names", "--noamp"}, "--names needs a value"},
           {{"--names=a", "--names=b"}, "--names is given twice"},
           {{"--noseed"}, "unknown flag '--noseed'"},
           {{"--max_step", "1"}, "did you mean --max_steps?"},
           {{"--undefok=a", "--ab"}, "unknown flag '--ab'"},
           {{"--flagfile"}, "--flagfile needs a value"}}) {
    EXPECT_REFUSED(Parsed(one.first), one.second);
  }
}

TEST(Flags, SayWhatUndefokDrops) {
  const Parsed parsed({"--old=1", "--nogone", "--amp", "--undefok", "old, gone"});
  EXPECT_TRUE(parsed.amp);
  EXPECT_EQ(parsed.flags.warnings().size(), 2);
}

TEST(Flags, ExpandFilesInPlace) {
  const data::Scratch scratch;
  const std::string outer = scratch / "outer";
  const std::string inner = scratch.write("inner", "--rate=2\r--flagfile=" + outer);
  scratch.write("outer", "\xef\xbb\xbf# A comment\r\n\r\n  --path=a b \r\n// Another\n--seed\n1\n" +
                             ("--flagfile\n" + inner));
  const Parsed parsed({"--seed=0", "--flagfile", outer, "--rate=3"});
  EXPECT_EQ(parsed.path, "a b");
  EXPECT_EQ(parsed.seed, 1);
  EXPECT_EQ(parsed.rate, 3);
  EXPECT_EQ(Parsed({"--flagfile=" + outer}).rate, 2);
  ASSERT_EQ(parsed.flags.warnings().size(), 1);
  EXPECT_TRUE(parsed.flags.warnings()[0].ends_with("includes itself"));

  scratch.write("inner", "\n--seed 1\n");
  EXPECT_REFUSED(Parsed({"--flagfile", outer}),
                 "inner', line 2: unknown flag '--seed 1'; write it");
  scratch.write("inner", "--amp\n--seed=x\n--rate=1\n");
  EXPECT_REFUSED(Parsed({"--flagfile", outer, "--amp"}), "inner', line 2: --seed must be");
}

TEST(Flags, RefuseAShellsSyntaxInFiles) {
  const data::Scratch scratch;
  for (const std::string value : {"\"a\"", "'a'", "a # Note", "a --amp"}) {
    const std::string file = scratch.write("flags", "--path=" + value);
    EXPECT_REFUSED(Parsed({"--flagfile", file}), "line 1: the value");
    scratch.write("flags", "--names=a\n--path\n" + value);
    const Parsed parsed({"--flagfile", file, "--names=b"});
    EXPECT_EQ(parsed.path, value);
    EXPECT_EQ(parsed.names, Words{"b"});
  }
}

TEST(Flags, RefuseFilesThatMultiply) {
  const data::Scratch scratch;
  std::string path = scratch.write("0", "--amp");
  for (int level = 1; level < 40; ++level) {
    const std::string line = "--flagfile=" + path + "\n";
    path = scratch.write(std::to_string(level), line + line);
  }
  EXPECT_REFUSED(Parsed({"--flagfile", path}), "more than 100 flag files");
}

TEST(Flags, ListTheirValues) {
  const Parsed parsed({"--dims=8", "--rate=24"});
  std::map<std::string, FlagValue> values;
  for (const Flag& flag : parsed.flags.flags()) values[flag.name()] = flag.value();
  EXPECT_TRUE(values["seed"] == FlagValue());
  EXPECT_TRUE(values["dims"] == FlagValue(Words{"8"}));
  EXPECT_TRUE(values["max_steps"] == FlagValue(std::int64_t{-1}));
  EXPECT_TRUE(parsed.flags.given("rate"));
  EXPECT_FALSE(parsed.flags.given("amp"));

  testing::internal::CaptureStdout();
  const Parsed help({"--dims=8", "--unknown", "--help"});
  EXPECT_TRUE(help.wants_help);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "512,256", testing::internal::GetCapturedStdout());
}

}  // namespace
}  // namespace roundel::cli
