"""`shard` of `tf.data` pipelines and of tensors, on ranks whose seeds differ or are missing."""

import itertools
import random

import numpy as np
import pytest
import tensorflow as tf

import roundel

Dataset = tf.data.Dataset
SAMPLES = 60


def numbers():
    return Dataset.range(SAMPLES)


def offsets_added_in_a_loop():
    dataset = numbers().shuffle(SAMPLES)
    for offset in (5, -5):
        dataset = dataset.map(lambda x: {"x": x + offset})  # noqa: B023
        dataset = dataset.map(lambda each: each["x"], num_parallel_calls=2, deterministic=False)
    return dataset.batch(4).prefetch(1)


def interleaved():
    starts = Dataset.range(0, SAMPLES, 10).shuffle(6)
    return starts.interleave(
        lambda start: Dataset.range(start, start + 10), 3, num_parallel_calls=3, deterministic=False
    )


def permuted_columns():
    order = np.random.default_rng().permutation(SAMPLES)
    pairs = Dataset.zip(tuple(map(Dataset.from_tensor_slices, (3 * order, 2 * order))))
    return pairs.shuffle(8).map(lambda thrice, twice: thrice - twice)


def generated():
    return Dataset.from_generator(
        lambda count: iter(random.sample(range(count), count)),
        args=[SAMPLES],
        output_signature=tf.TensorSpec([], tf.int64),
    ).batch(4)


def sampled():
    return Dataset.sample_from_datasets([Dataset.range(20), Dataset.range(20, SAMPLES)])


def augmented():
    noisy = numbers().shuffle(9).map(lambda x: (tf.random.uniform([2]), x))
    return noisy.filter(lambda _, x: x >= 0).map(lambda _, x: x)


PIPELINES = {
    "shuffle": lambda: numbers().shuffle(SAMPLES),
    "seed of the rank": lambda: numbers().shuffle(SAMPLES, seed=roundel.rank()).padded_batch(7),
    "shared seed": lambda: numbers().shuffle(SAMPLES, seed=3).batch(7),
    "beneath take": lambda: numbers().cache().shuffle(SAMPLES).repeat().take(SAMPLES),
    **{
        each.__name__: each
        for each in (
            offsets_added_in_a_loop,
            interleaved,
            permuted_columns,
            generated,
            sampled,
            augmented,
        )
    },
}


def flat(dataset):
    return [int(number) for each in dataset for number in np.ravel(each)]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_that_shuffles_gives_every_sample_once_in_each_epoch(job, name):
    def body():
        epochs = []
        for global_seed in (roundel.rank() * (name != "shared seed"), None):
            tf.random.set_seed(global_seed)
            dataset = PIPELINES[name]()
            if roundel.rank() == 0:
                next(iter(dataset))
            own = roundel.shard(dataset)
            epochs += [flat(own), flat(own), flat(roundel.shard(dataset))]
        return epochs

    epochs = list(zip(*job.run(body), strict=True))
    assert [sorted(itertools.chain(*each)) for each in epochs] == [list(range(SAMPLES))] * 6
    assert name == "sampled" or len({tuple(each[0]) for each in epochs[:3]}) > 1


@pytest.mark.parametrize("name", ["shuffle", "shared seed"])
def test_one_rank_may_look_into_its_shard(job, name):
    def body():
        tf.random.set_seed(1)
        own = roundel.shard(PIPELINES[name]())
        if roundel.rank() == 0:
            next(iter(own))
        tf.random.set_seed(None)
        return flat(own)

    assert sorted(itertools.chain(*job.run(body))) == list(range(SAMPLES))


@pytest.mark.parametrize("readers", [None, 2, tf.data.AUTOTUNE])
def test_files_that_are_listed_in_random_order(job, tmp_path, readers):
    for number in range(6):
        (tmp_path / f"{number}.txt").write_text("\n".join(map(str, range(number, SAMPLES, 6))))

    def body():
        files = Dataset.list_files(f"{tmp_path}/*.txt")
        lines = tf.data.TextLineDataset(files, num_parallel_reads=readers)
        return flat(roundel.shard(lines.map(tf.strings.to_number).shuffle(5)))

    assert sorted(itertools.chain(*job.run(body))) == list(range(SAMPLES))


def test_orders_that_cannot_be_made_equal_are_refused(job):
    def body():
        for dataset, message in [
            (numbers().shuffle(9, reshuffle_each_iteration=False).take(40), "splits the pipeline"),
            (numbers().filter(lambda _: tf.random.uniform([]) < 0.5), "what the Filter step"),
            (Dataset.range(2).flat_map(lambda _: numbers().shuffle(9)), "what the FlatMap step"),
            (Dataset.range(SAMPLES + roundel.rank()), "what the Range step"),
            (Dataset.from_tensor_slices([roundel.rank()] * 3), "differ in the samples"),
        ]:
            with pytest.raises(roundel.MismatchError, match=message):
                roundel.shard(dataset)
        with pytest.raises(roundel.UsageError, match="call it outside"):
            tf.function(lambda: roundel.shard(numbers().shuffle(9)), autograph=False)()

    job.run(body)


def test_tensors_of_every_kind(job):
    def body():
        whole = np.arange(14).reshape(7, 2) % 3
        columns = tf.constant(whole), tf.sparse.from_dense(whole), tf.ragged.constant(whole)
        dense, sparse, ragged = roundel.shard(columns)
        traced = tf.function(roundel.shard, autograph=False)(columns[0])
        for own in (dense, tf.sparse.to_dense(sparse), ragged.to_tensor(), traced):
            np.testing.assert_array_equal(own, whole[roundel.rank() :: 3])

    job.run(body)
