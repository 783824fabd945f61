import numpy as np
import pytest

import roundel
from harness import Job


@pytest.fixture(scope="module")
def job():
    with Job(3) as ranks:
        yield ranks


class Squares:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index**2


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(10) ** 2,
        lambda: [n**2 for n in range(10)],
        lambda: (n**2 for n in range(10)),
        Squares,
    ],
)
def test_every_sample_is_on_exactly_one_rank(job, make):
    shards = job.run(lambda: [int(sample) for sample in roundel.shard(make())])
    assert shards == [[0, 9, 36, 81], [1, 16, 49], [4, 25, 64]]


def test_a_shard_of_an_iterable_lasts_for_every_epoch(job):
    def body():
        samples = roundel.shard(dict.fromkeys("abcd").keys())
        return "".join(samples), "".join(samples)

    assert job.run(body) == [("ad", "ad"), ("b", "b"), ("c", "c")]


def test_columns_stay_aligned(job):
    def body():
        features, labels = roundel.shard(({"x": np.arange(4)}, list("abcd")))
        with pytest.raises(ValueError, match=r"one length, not \[4, 3\]"):
            roundel.shard((np.arange(4), np.arange(3)))
        for unordered in ({1, 2}, "data.csv", 5, (1, 2)):
            with pytest.raises(ValueError, match="cannot shard"):
                roundel.shard(unordered)
        return features["x"].tolist(), labels

    assert job.run(body) == [([0, 3], ["a", "d"]), ([1], ["b"]), ([2], ["c"])]


@pytest.mark.parametrize(("samples", "batch_size"), [(0, 4), (3, 1), (12, 4), (13, 4), (193, 64)])
def test_batches_cover_every_sample_once_in_equal_numbers(job, samples, batch_size):
    by_rank = job.run(roundel.shard_batches, samples, batch_size, seed=5)
    assert [len(batches) for batches in by_rank] == [int(np.ceil(samples / batch_size / 3))] * 3
    batches = [batch.tolist() for batches in by_rank for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(samples))
    assert all(1 <= len(batch) <= batch_size for batch in batches)


def test_batches_follow_the_seed_and_are_never_empty(job):
    def body():
        with pytest.raises(ValueError, match="empty batch"):
            roundel.shard_batches(2, 8)
        return [roundel.shard_batches(30, 10, seed)[0].tolist() for seed in (None, 1, 1, 2)]

    plain, first, again, other = job.run(body)[0]
    assert plain == list(range(10))
    assert plain != first == again != other
