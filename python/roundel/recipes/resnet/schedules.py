"""The learning rate as a function of the step."""

import bisect
import math
from collections.abc import Callable, Mapping
from typing import Any

Schedule = Callable[[int], float]

_POLYNOMIAL_END = 0.0001


def _polynomial_fallback(global_batch: int) -> tuple[float, float]:
    """The peak rate and the epochs of warm-up."""
    if global_batch < 16384:
        return 10.0, 5
    return (25.0, 5) if global_batch < 32768 else (31.2, 25)


def make_schedule(
    settings: Mapping[str, Any], global_batch: int, epoch_steps: int, epochs: int
) -> Schedule:
    """`settings` is the section `model.learning_rate`."""
    name, scale = settings["name"], settings["scale_by_batch_size"]
    peak: float = settings["initial_lr"] * (scale * global_batch if scale else 1)
    warmup_epochs = settings["warmup_epochs"]
    if name == "cosine_with_warmup":
        peak = 0.1 * global_batch / 256
    if name == "polynomial":
        usual_peak, usual_warmup = _polynomial_fallback(global_batch)
        peak = peak or usual_peak
        warmup_epochs = usual_warmup if warmup_epochs is None else warmup_epochs
    warmup: float = (warmup_epochs or 0) * epoch_steps
    remainder = epochs * epoch_steps - warmup

    def stepwise(step: int) -> float:
        examples = settings["examples_per_epoch"]
        unit = examples // global_batch if examples else epoch_steps
        passed = bisect.bisect_left([each * unit for each in settings["boundaries"]], step)
        return float(global_batch * settings["multipliers"][passed])

    def exponential(step: int) -> float:
        periods = step / (settings["decay_epochs"] * epoch_steps)
        exponent = math.floor(periods) if settings["staircase"] else periods
        return peak * math.pow(settings["decay_rate"], exponent)

    def cosine_with_warmup(step: int) -> float:
        return peak * (1 + math.cos(math.pi * (step - warmup) / remainder)) / 2

    def polynomial(step: int) -> float:
        left = 1 - (step - warmup) / (remainder + 1)
        return (peak - _POLYNOMIAL_END) * left**2 + _POLYNOMIAL_END

    decays = (stepwise, exponential, cosine_with_warmup, polynomial)
    decay = next(each for each in decays if each.__name__ == name)
    return lambda step: peak * step / warmup if step < warmup else decay(step)
