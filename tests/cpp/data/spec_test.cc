#include <fmt/core.h>
#include <gtest/gtest.h>

#include "data/feature_spec.h"
#include "data/fuzz_targets.h"
#include "data/split_binary.h"
#include "data/support.h"

namespace roundel::data {
namespace {

FeatureSpec parse(const std::string& text, SpecUse use = SpecUse::kSplitBinary) {
  return parse_feature_spec(text, "spec.yaml", use);
}

std::string edited(std::string_view from, std::string_view to) {
  std::string text(kSampleSpec);
  return text.replace(text.find(from), from.size(), to);
}

TEST(Spec, TakesOrderFromTheChannelsAndFollowsAliases) {
  const FeatureSpec spec = parse(std::string(kSampleSpec));
  EXPECT_EQ(spec.numerical, (std::vector<std::string>{"price", "age"}));
  ASSERT_EQ(spec.categorical.size(), 1);
  EXPECT_EQ(spec.categorical[0].cardinality, 900);
  EXPECT_EQ(spec.categorical[0].id_bytes, 2);
  EXPECT_EQ(spec.chunks(Split::kTest)[0].features, spec.numerical);
  EXPECT_EQ(spec.chunks(Split::kTest)[2].file, "te/y.bin");
}

TEST(Spec, KeepsAnyNameThroughWriting) {
  FeatureSpec spec = default_spec({126, 127, 32766, 32767}, 0);
  spec.numerical = {"null", "a: b, [c]", "\"q\"\\\n\t", "größe", "1.5", "*x", " ", "~", "\u0085"};
  const FeatureSpec back = parse(format_feature_spec(with_default_layout(spec)));
  EXPECT_EQ(back.numerical, spec.numerical);
  std::vector<std::size_t> widths;
  widths.reserve(back.categorical.size());
  for (const CategoricalFeature& feature : back.categorical) widths.push_back(feature.id_bytes);
  EXPECT_EQ(widths, (std::vector<std::size_t>{1, 2, 2, 4}));
}

TEST(Spec, IsRefusedWithLineAndCause) {
  for (const auto& one : std::vector<std::array<std::string_view, 3>>{
           {"900", "many", "line 2: the cardinality of 'shop' must be an integer"},
           {"900", "auto", "line 2: the cardinality"},
           {"900", "0", "line 2: the cardinality"},
           {"900", "32769", "line 2: the 32769 ids of 'shop' do not fit its dtype"},
           {"900", "9, hotness: 2", "line 2: 'shop' is multi-hot"},
           {"int16", "int64", "line 2: the dtype of 'shop' must be int8, int16 or int32"},
           {"float16", "float32", "line 3: the dtype of 'price' must be float16"},
           {"  price:", "  age:", "line 4: the key 'age' appears twice"},
           {"[shop]", "[shop, shop]", "line 7: 'shop' appears twice"},
           {"[shop]", "[mall]", "line 7: 'mall' is not declared"},
           {"[shop]", "[]", "line 2: 'shop' is in no channel"},
           {"[shop]", "shop", "line 7: the channel 'categorical' must be a list"},
           {"[bought]", "[]", "needs one label"},
           {"*nums", "[age, price]", "line 12: a chunk must hold"},
           {"split_binary", "csv", "line 12: the chunk's type must be split_binary"},
           {"tr/y.bin", "a, b", "line 14: a chunk needs one file"},
           {"  - {type: split_binary, features: [shop]", "#", "'train' has no chunk with 'shop'"},
           {"  test:", "  validation:", "unknown key 'validation'"},
           {"metadata", "extra", "line 19: the spec has the unknown key 'extra'"},
           {"[shop]", "[shop", "bad syntax"},
           {"{}", "{}\n---\na: 1", "line 21: a second document"},
           {"{}", "&a [*a]", "line 19: an alias contains itself"}}) {
    EXPECT_REFUSED(parse(edited(one[0], one[1])), std::string(one[2]));
  }
  EXPECT_REFUSED(parse(""), "'spec.yaml', line 1: the spec must be a mapping");
  EXPECT_REFUSED(parse(std::string(kSampleSpec), SpecUse::kSynthetic), "'shop' lacks 'alpha'");
}

TEST(Spec, RefusesAliasBombsAndDeepNesting) {
  std::string wide = "\n  a0: &a0 [x, x]";
  std::string tall = wide;
  for (int i = 1; i < 100; ++i) {
    wide += fmt::format("\n  a{0}: &a{0} [*a{1}, *a{1}, *a{1}]", i, i - 1);
    tall += fmt::format("\n  a{0}: &a{0} [*a{1}]", i, i - 1);
  }
  EXPECT_REFUSED(parse(edited("{}", wide)), "exceeds the limit of 32 MiB");
  EXPECT_REFUSED(parse(edited("{}", tall)), "deeper than the limit of 32");
  EXPECT_REFUSED(parse(edited("{}", std::string(20000, '['))), "deeper than the limit of 32");
  const Scratch scratch;
  const std::filesystem::path large = scratch.write("large", std::string(kMaxSpecBytes + 1, '#'));
  EXPECT_REFUSED(load_feature_spec(large, SpecUse::kCsv), "larger than the limit");
}

}  // namespace
}  // namespace roundel::data
