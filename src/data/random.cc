#include "data/random.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "data/random.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include <hwy/highway.h>
// clang-format on

// Highway's own Log and Exp use fused multiply-adds where there are any, which would give hosts of
// different kinds different ids.

HWY_BEFORE_NAMESPACE();
namespace roundel::data::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kMaxLanes = 16;
using Reals = hn::CappedTag<float, kMaxLanes>;
using Integers = hn::RebindToSigned<Reals>;
using Bits = hn::RebindToUnsigned<Reals>;

HWY_INLINE hn::Vec<Reals> real(float value) { return hn::Set(Reals(), value); }

HWY_INLINE hn::Vec<Bits> scramble(hn::Vec<Bits> bits, std::uint32_t factor) {
  return hn::Mul(hn::Xor(bits, hn::ShiftRight<16>(bits)), hn::Set(Bits(), factor));
}

/// Uniform on (0, 1], with full relative precision near 0.
HWY_INLINE hn::Vec<Reals> to_unit(hn::Vec<Bits> bits) {
  const auto whole = hn::ConvertTo(Reals(), hn::BitCast(Integers(), hn::ShiftRight<1>(bits)));
  return hn::Mul(hn::Add(whole, real(0.5F)), real(0x1p-31F));
}

/// Of x + small, where `small` is what rounding x lost. The mantissa m is taken around 1, and
/// ln m = 2 atanh(s) with s = (m - 1) / (m + 1).
HWY_INLINE hn::Vec<Reals> logarithm(hn::Vec<Reals> x, hn::Vec<Reals> small) {
  const auto bits = hn::BitCast(Integers(), x);
  const auto root_half = hn::BitCast(Integers(), real(std::numbers::sqrt2_v<float> / 2));
  const auto exponent = hn::ShiftRight<23>(hn::Sub(bits, root_half));
  const auto m = hn::BitCast(Reals(), hn::Sub(bits, hn::ShiftLeft<23>(exponent)));
  // `small` matters only where the logarithm is near 0.
  const auto extra = hn::IfThenElseZero(hn::Eq(m, x), small);
  const auto s = hn::Div(hn::Add(hn::Sub(m, real(1)), extra), hn::Add(m, real(1)));
  const auto square = hn::Mul(s, s);
  auto series = real(2.0F / 7);
  for (const float term : {2.0F / 5, 2.0F / 3, 2.0F}) {
    series = hn::Add(hn::Mul(series, square), real(term));
  }
  return hn::Add(hn::Mul(series, s),
                 hn::Mul(hn::ConvertTo(Reals(), exponent), real(std::numbers::ln2_v<float>)));
}

/// For y from about 0 to 22.
HWY_INLINE hn::Vec<Reals> exponential(hn::Vec<Reals> y) {
  const auto twos = hn::ConvertTo(
      Integers(), hn::Add(hn::Mul(y, real(std::numbers::log2e_v<float>)), real(0.5F)));
  const auto rest =
      hn::Sub(y, hn::Mul(hn::ConvertTo(Reals(), twos), real(std::numbers::ln2_v<float>)));
  auto series = real(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::Add(hn::Mul(series, rest), real(term));
  }
  return hn::BitCast(Reals(), hn::Add(hn::BitCast(Integers(), series), hn::ShiftLeft<23>(twos)));
}

/// Each stage has a loop of its own: as one chain they are too long for the processor to overlap.
void draw_run(const PowerLaw& law, std::uint64_t key, std::uint32_t first,
              std::span<std::int32_t> ids) {
  constexpr std::size_t kBlock = 256;
  const std::size_t lanes = hn::Lanes(Reals());
  std::array<std::uint32_t, kBlock> bits{};
  std::array<float, kBlock> logarithms{};
  std::array<std::int32_t, kBlock> drawn{};
  for (std::size_t done = 0; done < ids.size(); done += kBlock) {
    const std::size_t count = std::min(kBlock, ids.size() - done);
    const auto start = static_cast<std::uint32_t>(first + done + key);
    for (std::size_t i = 0; i < count; i += lanes) {
      auto state =
          hn::Add(hn::Iota(Bits(), 0), hn::Set(Bits(), start + static_cast<std::uint32_t>(i)));
      state = scramble(scramble(state, 0x85ebca6b), 0xc2b2ae35);
      state = hn::Xor(state, hn::Set(Bits(), static_cast<std::uint32_t>(key >> 32)));
      hn::StoreU(scramble(scramble(state, 0x7feb352d), 0x846ca68b), Bits(), &bits[i]);
    }
    for (std::size_t i = 0; i < count; i += lanes) {
      const auto step = hn::Mul(to_unit(hn::LoadU(Bits(), &bits[i])), real(law.slope));
      const auto base = hn::Add(real(law.origin), step);
      const auto lost = hn::Sub(step, hn::Sub(base, real(law.origin)));
      hn::StoreU(hn::Mul(logarithm(base, lost), real(law.power)), Reals(), &logarithms[i]);
    }
    for (std::size_t i = 0; i < count; i += lanes) {
      const auto x = hn::Min(exponential(hn::LoadU(Reals(), &logarithms[i])), real(0x1.fffffep30F));
      // Single precision would skip many large ids, so each is spread over 1/16384 of its value.
      const auto jitter = to_unit(scramble(hn::LoadU(Bits(), &bits[i]), 0x9e3779b1));
      const auto spread = hn::Mul(hn::Mul(x, real(0x1p-14F)), jitter);
      const auto id = hn::Sub(hn::Sub(hn::ConvertTo(Integers(), x), hn::Set(Integers(), 1)),
                              hn::ConvertTo(Integers(), spread));
      hn::StoreU(hn::Min(hn::Max(id, hn::Zero(Integers())), hn::Set(Integers(), law.last_id)),
                 Integers(), &drawn[i]);
    }
    std::copy_n(drawn.begin(), count, &ids[done]);
  }
}

}  // namespace
}  // namespace roundel::data::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::data {

HWY_EXPORT(draw_run);

PowerLaw::PowerLaw(std::int64_t cardinality, double alpha)
    : last_id(static_cast<std::int32_t>(cardinality - 1)) {
  // At alpha = 1 the formula is 0 / 0, and its limit is as good as any value this close.
  const double gamma = std::abs(1 - alpha) < 1e-9 ? 1e-9 : 1 - alpha;
  const double rise = std::expm1(gamma * std::log1p(static_cast<double>(cardinality)));
  // x^gamma is uniform between 1 and 1 + rise. If that end is near 0, it needs the precision.
  const bool from_far_end = rise < -0.5;
  origin = static_cast<float>(from_far_end ? 1 + rise : 1);
  slope = static_cast<float>(from_far_end ? -rise : rise);
  power = static_cast<float>(1 / gamma);
}

void PowerLaw::draw(std::uint64_t key, std::uint64_t first, std::span<std::int32_t> ids) const {
  // Lanes count in 32 bits; each run of 2^32 positions gets a key of its own.
  while (!ids.empty()) {
    const std::uint64_t run = first >> 32;
    const std::size_t count = std::min<std::uint64_t>(ids.size(), ((run + 1) << 32) - first);
    HWY_DYNAMIC_DISPATCH(draw_run)
    (*this, random_bits(key, run), static_cast<std::uint32_t>(first), ids.first(count));
    first += count;
    ids = ids.subspan(count);
  }
}

}  // namespace roundel::data
#endif
