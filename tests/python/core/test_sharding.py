import collections
import http
import itertools
import os
import random

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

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


def test_batches_follow_the_first_ranks_seed(job):
    by_rank = job.run(lambda: roundel.shard_batches(30, 4, seed=roundel.rank() or None))
    assert sorted(np.concatenate([each for own in by_rank for each in own])) == list(range(30))


def test_nested_and_sparse_columns(job):
    def body():
        x, y = np.arange(14.0).reshape(7, 2), np.arange(7)
        pair = collections.namedtuple("pair", "a b")
        (inputs, named), labels, weights = roundel.shard((([x, x + 1], pair(y, {"k": y})), y, None))
        own = slice(roundel.rank(), None, 3)
        assert_array_equal(inputs, [x[own], x[own] + 1])
        assert_array_equal([named.a, named.b["k"], labels], [y[own]] * 3)
        assert weights is None
        assert_array_equal(roundel.shard([x, y])[1], y[own])
        # These lists hold samples.
        assert_array_equal(roundel.shard((list(x), y))[0], x[own])
        assert_array_equal(roundel.shard(list(x.T.repeat(2, 0))), x.T.repeat(2, 0)[own])
        for kind in (scipy.sparse.coo_matrix, scipy.sparse.csc_array, scipy.sparse.dia_matrix):
            assert_array_equal(roundel.shard((kind(x), y))[0].toarray(), x[own])

    job.run(body)


def test_tables_are_dealt_by_position(job):
    pandas = pytest.importorskip("pandas")

    def body():
        table = pandas.DataFrame({"shard": range(9), "text": list("abcdefghi")}, np.arange(9) / 2)
        table = table.sample(frac=1, random_state=roundel.rank())
        rows, numbers = roundel.shard((table, table["shard"]))
        return list(zip(numbers, rows["text"], strict=True))

    assert sorted(each for own in job.run(body) for each in own) == list(enumerate("abcdefghi"))


def test_columns_that_each_rank_has_shuffled_take_the_first_ranks_order(job):
    def body():
        order = np.random.default_rng(roundel.rank()).permutation(200)
        pictures = np.zeros((200, 30, 30), "f")
        pictures[:, 7, 11] = order
        columns = pictures, order % 2, [f"{each}.png" for each in order]
        pictures, labels, names = map(roundel.shard, columns)
        return list(zip(pictures[:, 7, 11].tolist(), labels.tolist(), names, strict=True))

    samples = sorted(each for own in job.run(body) for each in own)
    assert samples == [(each, each % 2, f"{each}.png") for each in range(200)]


def test_ranks_with_other_samples_are_refused_but_last_bits_are_spared(job):
    def body():
        rank = roundel.rank()
        for dataset, message in [
            (np.arange(9 + rank), "ranks 0 and 1 differ in the number of samples, 9 and 10"),
            (
                np.random.default_rng(rank // 2).random((9, 2)),
                "ranks 0 and 2 differ in the samples",
            ),
            ([*range(500), rank, *range(500)], "differ in the samples"),
            (Squares() if rank else [1], "rank 1 has a dataset of length 10"),
            (Lookup(lambda index: index + rank), "differ in the samples"),
            ((each + rank for each in range(9)), "differ in the first samples"),
        ]:
            with pytest.raises(roundel.MismatchError, match=message):
                roundel.shard(dataset)
        with pytest.raises(roundel.MismatchError, match="size of the whole dataset"):
            roundel.shard_batches(30 + rank, 4)
        values = np.linspace(1, 2, 9, dtype="f")
        return len(roundel.shard(np.nextafter(values, 3, dtype="f") if rank else values))

    assert job.run(body) == [3, 3, 3]


class Lookup:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.function(index)


class Shuffled:
    """It opens its file on first use, and adds noise that nobody can seed."""

    def __init__(self):
        self.order = np.random.default_rng().permutation(40)
        self.file = None
        self.settings = {"type": np.float32, "library": np, "kinds": http.HTTPStatus, "me": self}

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.file = "open"
        return int(self.order[index]), os.urandom(4)


def test_a_dataset_may_shuffle_itself_before_it_is_dealt_but_not_afterwards(job):
    def body():
        dataset = Shuffled()
        own = roundel.shard(dataset)
        assert dataset.file is None
        samples = [number for number, _ in own]
        dataset.order = dataset.order[::-1]
        with pytest.raises(roundel.UsageError, match="order was shuffled after shard"):
            list(own)
        return samples

    assert sorted(each for own in job.run(body) for each in own) == list(range(40))


class Reshuffling:
    def __init__(self, shuffle):
        self.shuffle = shuffle
        self.items = list(range(50))
        self.generator = np.random.default_rng()

    def __iter__(self):
        self.shuffle(self)
        for item in self.items:
            yield item, random.random(), os.urandom(4)


SHUFFLES = {
    "random": lambda self: random.shuffle(self.items),
    "numpy": lambda self: np.random.shuffle(self.items),  # noqa: NPY002
    "attribute": lambda self: self.generator.shuffle(self.items),
    "new generator": lambda self: np.random.default_rng().shuffle(self.items),
    "new Random": lambda self: random.Random().shuffle(self.items),
}


@pytest.mark.parametrize("how", SHUFFLES)
def test_an_iterable_that_shuffles_gives_every_sample_once_in_each_epoch(job, how):
    def body():
        random.seed(roundel.rank())
        own = roundel.shard(Reshuffling(SHUFFLES[how]))
        epochs = []
        for _ in range(3):
            if roundel.rank() == 1:
                next(iter(own))
            list(itertools.islice(own, 5))
            epochs.append([item for item, *_ in own])
        for _ in range(2):
            generator = roundel.shard(iter(Reshuffling(SHUFFLES[how])))
            epochs.append([item for item, *_ in generator])
        assert random.random() == random.Random(roundel.rank()).random()
        return epochs

    epochs = list(zip(*job.run(body), strict=True))
    assert [sorted(itertools.chain(*each)) for each in epochs] == [list(range(50))] * 5
    assert len({tuple(each[0]) for each in epochs}) == 5


def test_a_shuffle_out_of_reach_is_refused(job):
    def body():
        with pytest.raises(roundel.MismatchError, match="seed what orders or splits it alike"):
            roundel.shard(Reshuffling(lambda self: random.SystemRandom().shuffle(self.items)))

    job.run(body)


def test_comparing_a_stream_loses_nothing_and_keeps_its_errors(job):
    def reusing_a_buffer():
        buffer = np.zeros(1)
        for buffer[0] in range(9):
            yield buffer
        raise KeyError("at the end")

    class Once:
        def __init__(self):
            self.rest = iter(range(30))

        def __iter__(self):
            yield from self.rest

    def body():
        own = roundel.shard(reusing_a_buffer())
        first = [next(own).item() for _ in range(3)]
        with pytest.raises(KeyError, match="at the end"):
            next(own)
        return first, list(roundel.shard(Once()))

    assert job.run(body) == [([*range(r, 9, 3)], [*range(r, 30, 3)]) for r in range(3)]
