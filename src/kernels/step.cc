#include "kernels/float_mode.h"
#include "kernels/kernels.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/step.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include "kernels/codecs-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::kernels::HWY_NAMESPACE {
namespace {

enum class Form : std::uint8_t { kPlain, kMomentum, kAdam };

template <typename D>
HWY_INLINE auto splat(D d, double value) {
  return hn::Set(d, static_cast<float>(value));
}

/// The weights in full precision: their master copy, except where they have changed since.
template <typename Codec, typename D>
HWY_INLINE auto load_weights(D d, const std::byte* weights, const float* master) {
  const auto stored = Codec::load(d, weights);
  if constexpr (Codec::kBytes == sizeof(float)) {
    return stored;
  } else {
    const auto precise = hn::LoadU(d, master);
    return hn::IfThenElse(hn::Eq(Codec::round(d, precise), stored), precise, stored);
  }
}

/// Steps from element `index` on, and returns where it stopped.
template <typename Codec, Form kForm, typename D>
HWY_INLINE std::size_t step_vectors(D d, const OptimizerStep& step, const Reduction& reduction,
                                    Sources sources, Destinations destinations, std::size_t index,
                                    std::size_t count) {
  const auto prescale = splat(d, reduction.prescale);
  const auto postscale = splat(d, step.maximize ? -reduction.postscale : reduction.postscale);
  const auto rate = splat(d, step.rate);
  const auto weight_decay = splat(d, step.weight_decay);
  const auto kept = splat(d, 1 - step.decoupled_decay);
  const auto beta1 = splat(d, step.beta1);
  const auto gain1 = splat(d, kForm == Form::kAdam ? 1 - step.beta1 : 1 - step.dampening);
  const auto beta2 = splat(d, step.beta2);
  const auto gain2 = splat(d, 1 - step.beta2);
  const auto correction = splat(d, step.root_scale);
  const auto epsilon = splat(d, step.epsilon);
  // Copies, which the compiler knows that the stores do not change.
  const bool decays = step.weight_decay != 0;
  const bool nesterov = step.nesterov;
  float* const first = step.first_moment;
  float* const second = step.second_moment;
  float* const master = step.master;
  const std::byte* const weights = destinations[0];

  for (; index + hn::Lanes(d) <= count; index += hn::Lanes(d)) {
    const std::size_t at = index * Codec::kBytes;
    auto gradient = hn::Zero(d);
    for (const std::byte* source : sources) {
      request_ahead(source + at);
      gradient = hn::Add(gradient, hn::Mul(Codec::load(d, source + at), prescale));
    }
    gradient = hn::Mul(gradient, postscale);
    request_ahead(weights + at);
    auto weight =
        load_weights<Codec>(d, weights + at, master == nullptr ? nullptr : master + index);
    if (decays) gradient = hn::Add(gradient, hn::Mul(weight_decay, weight));

    auto direction = gradient;
    if constexpr (kForm != Form::kPlain) {
      request_ahead(first + index);
      direction = hn::Add(hn::Mul(beta1, hn::LoadU(d, first + index)), hn::Mul(gain1, gradient));
      hn::StoreU(direction, d, first + index);
    }
    if constexpr (kForm == Form::kMomentum) {
      if (nesterov) direction = hn::Add(gradient, hn::Mul(beta1, direction));
    } else if constexpr (kForm == Form::kAdam) {
      request_ahead(second + index);
      const auto square = hn::Add(hn::Mul(beta2, hn::LoadU(d, second + index)),
                                  hn::Mul(hn::Mul(gain2, gradient), gradient));
      hn::StoreU(square, d, second + index);
      direction = hn::Div(direction, hn::Add(hn::Mul(hn::Sqrt(square), correction), epsilon));
    }
    weight = hn::Sub(hn::Mul(weight, kept), hn::Mul(rate, direction));
    if constexpr (Codec::kBytes < sizeof(float)) {
      request_ahead(master + index);
      hn::StoreU(weight, d, master + index);
    }
    for (std::byte* destination : destinations) Codec::store(d, weight, destination + at);
  }
  return index;
}

template <typename Codec, Form kForm>
void step_typed(const OptimizerStep& step, const Reduction& reduction, Sources sources,
                Destinations destinations, std::size_t count) {
  const std::size_t tail = step_vectors<Codec, kForm>(hn::ScalableTag<float>(), step, reduction,
                                                      sources, destinations, 0, count);
  step_vectors<Codec, kForm>(hn::CappedTag<float, 1>(), step, reduction, sources, destinations,
                             tail, count);
}

void step_floats(const OptimizerStep& step, const Reduction& reduction, DType dtype,
                 Sources sources, Destinations destinations, std::size_t count) {
  const auto run = [&]<typename Codec>(Codec) {
    if (step.rule == OptimizerStep::Rule::kAdam) {
      step_typed<Codec, Form::kAdam>(step, reduction, sources, destinations, count);
    } else if (step.beta1 != 0) {
      step_typed<Codec, Form::kMomentum>(step, reduction, sources, destinations, count);
    } else {
      step_typed<Codec, Form::kPlain>(step, reduction, sources, destinations, count);
    }
  };
  dtype == DType::kBfloat16 ? run(Bfloat16Codec()) : run(NativeCodec<float>());
}

}  // namespace
}  // namespace roundel::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::kernels {

HWY_EXPORT(step_floats);

void reduce_and_step(OptimizerStep step, std::size_t first, Reduction reduction, DType dtype,
                     Sources sources, Destinations destinations, std::size_t count) {
  if (reduction.op == ReduceOp::kAverage) {
    reduction.postscale /= static_cast<double>(sources.size());
  }
  for (float** state : {&step.first_moment, &step.second_moment, &step.master}) {
    if (*state != nullptr) *state += first;
  }
  // The moments of an idle weight decay into subnormals and stay there, which is very slow.
  const FloatMode mode(Subnormals::kFlushed);
  HWY_DYNAMIC_DISPATCH(step_floats)(step, reduction, dtype, sources, destinations, count);
}

}  // namespace roundel::kernels
#endif
