import numpy as np
import pytest

from roundel.errors import UsageError
from roundel.recipes.training.schedule import Schedule, deal, has_stalled, scale


def test_the_scaling_formulas():
    weak, strong = scale("weak", 128, 8, 0.001, ranks=3), scale("strong", 128, 8, 0.001, ranks=4)
    assert (weak.batch, weak.rate) == (384, pytest.approx(0.004))
    assert (strong.batch, strong.rate) == (128, pytest.approx(0.004))
    assert scale("weak", 10, 40, 1, ranks=1).rate == 0.5  # The quotient is not floored.
    assert "batch size: 128 (32 a rank, strong scaling)" in strong.explanation
    with pytest.raises(UsageError, match="a batch of 2 by 3 ranks"):
        scale("strong", 2, 1, 1, ranks=3)


@pytest.mark.parametrize("seed", range(30))
def test_an_epoch_holds_each_sample_once(seed):
    random = np.random.default_rng(seed)
    samples, batch = random.integers(1, 500), random.integers(1, 40)
    lengths = random.integers(0, 99, samples) if seed % 2 else None
    batches = deal(samples, batch, [seed, 0], lengths)
    sizes = list(map(len, batches))
    assert sorted(np.concatenate(batches)) == list(range(samples))
    assert len(batches) == -(-samples // batch)
    assert max(sizes) <= min(batch, min(sizes) + 1)


def test_epochs_differ_and_texts_of_like_length_meet():
    lengths = np.random.default_rng(0).integers(1, 100, 2000)
    first, second = (deal(2000, 20, [0, epoch], lengths) for epoch in (0, 1))
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    assert sum(lengths[each].max() * len(each) for each in first) < 1.1 * lengths.sum()


def test_the_rate_warms_up_and_falls():
    def rates(schedule):
        return [schedule.rate(epoch, step, 2, []) for epoch in range(3) for step in range(2)]

    assert rates(Schedule(8, 3, 2, start=0.5, falls=False)) == [5, 6, 7, 8, 8, 8]
    assert rates(Schedule(8, 3, 1, start=0, falls=True)) == [4, 8, 8, 6, 4, 2]
    assert rates(Schedule(8, 3, 0, start=0, falls=False)) == [8] * 6


def test_patience():
    assert not has_stalled([2, 1, *[1] * 9])
    assert has_stalled([2, 1, *[1] * 10])
