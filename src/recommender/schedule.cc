#include "recommender/schedule.h"

#include <cmath>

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
