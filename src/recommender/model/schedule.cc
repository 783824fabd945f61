#include "recommender/model/schedule.h"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

namespace roundel::recommender {

double Schedule::rate(std::size_t step) const {
  const auto now = static_cast<double>(step);
  const auto warmup = static_cast<double>(warmup_steps);
  if (now < warmup) return base_rate * now / warmup;
  const double decayed = now - static_cast<double>(decay_start_step);
  if (decayed < 0) return base_rate;
  const auto length = static_cast<double>(decay_steps);
  return decayed < length ? base_rate * std::pow((length - decayed) / length, 2) : 0;
}

std::size_t Schedule::end() const {
  return std::max(
      static_cast<std::size_t>(warmup_steps),
      static_cast<std::size_t>(decay_start_step) + static_cast<std::size_t>(decay_steps));
}

bool Schedule::is_zero(std::size_t first, std::size_t last) const {
  const std::size_t first_above_zero = warmup_steps > 0 ? 1 : 0;
  return static_cast<float>(base_rate) == 0 ||
         std::max(first, first_above_zero) >= std::min(last, end());
}

std::string Schedule::why_zero(std::size_t step) const {
  if (static_cast<float>(base_rate) == 0) return "--learning_rate is 0";
  if (step == 0 && warmup_steps > 0 && end() > 1) {
    return "the only step is the first of the warm-up; give a smaller --batch_size, more --epochs "
           "or --max_steps, or --warmup_steps 0";
  }
  return fmt::format("it has decayed to 0 by step {}; raise --decay_start_step or --decay_steps",
                     end());
}

// The points are round(k (batches - 1) / count) for k = 1 to count, with ties to even.
bool is_evaluation_point(std::size_t index, std::size_t batches, std::size_t count) {
  if (count == 0) return false;
  if (batches == 1) return true;
  const auto last = static_cast<double>(batches - 1);
  const auto points = static_cast<double>(count);
  const auto here = static_cast<double>(index);
  const auto lands_here = [&](double k) { return k >= 1 && std::rint(k * last / points) == here; };
  const double nearest = here * points / last;
  return lands_here(std::floor(nearest)) || lands_here(std::floor(nearest) + 1);
}

}  // namespace roundel::recommender
