"""`fit` takes what `shard` makes of its inputs, and trains on every sample once."""

import pickle
import random

import numpy as np
import pytest
import scipy.sparse

import roundel

SAMPLES, BATCH = 20, 4


def batches_class(keras, shuffle):
    class Batches(keras.utils.Sequence):
        def __init__(self, **options):
            super().__init__(**options)
            self.order = np.random.default_rng().permutation(SAMPLES)

        def __len__(self):
            return SAMPLES // BATCH

        def __getitem__(self, index):
            x = np.eye(SAMPLES, dtype="f")[self.order[index * BATCH : (index + 1) * BATCH]]
            return (x, x), np.ones((BATCH, 1), "f")

        def on_epoch_end(self):
            shuffle(self.order)

    return Batches


def times_trained(keras, hvd, *data, steps=1, **options):
    """Each sample has a weight of its own, which goes up by one whenever it is trained on."""
    inputs = [keras.Input((SAMPLES,)), keras.Input((SAMPLES,))]
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(inputs, keras.layers.add([dense(each) for each in inputs]))
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(hvd.size() / 2))

    class Rise(keras.losses.Loss):
        def call(self, targets, outputs):
            return -targets * outputs

    model.compile(optimizer, Rise(reduction="sum"), steps_per_execution=steps)
    # Or else Keras looks into the data first, and its workers serve what they read then again.
    model.fit([np.zeros((1, SAMPLES))] * 2, np.zeros((1, 1)), verbose=0)
    model.fit(*data, verbose=0, **options)
    return dense.get_weights()[0].ravel().round(3).tolist()


def test_fit_trains_on_every_sample_once(job):
    def body():
        import roundel.keras as hvd
        from roundel.keras._version import IS_KERAS_3, keras

        x, y = np.eye(SAMPLES, dtype="f"), np.ones((SAMPLES, 1), "f")
        batches = batches_class(keras, np.random.shuffle)

        def generator():
            for rows in np.split(np.random.default_rng().permutation(SAMPLES), 5):
                yield (x[rows], x[rows]), y[rows]

        def count(*data, **options):
            return times_trained(keras, hvd, *data, **options)

        counts = {
            "list": count(hvd.shard([x, x]), hvd.shard(y)),
            "sparse": count(*hvd.shard(([scipy.sparse.coo_matrix(x), x], y))),
            "generator": count(hvd.shard(generator())),
            "PyDataset": [each / 3 for each in count(hvd.shard(batches()), epochs=3)],
        }
        if IS_KERAS_3:
            own = hvd.shard(batches(workers=2))
            assert own.workers == 2
            counts["steps"] = [each / 3 for each in count(hvd.shard(batches()), epochs=3, steps=2)]
            counts["workers"] = [each / 2 for each in count(own, epochs=2)]
        if IS_KERAS_3 and keras.backend.backend() == "torch":
            import torch

            samples = [((row, row), y[0]) for row in x]
            loader = torch.utils.data.DataLoader(samples, BATCH, shuffle=True)
            counts["loader"] = count(hvd.shard(loader))
        return counts

    for counts in job.run(body):
        assert counts == dict.fromkeys(counts, [1] * SAMPLES)


def test_a_py_dataset_may_shuffle_by_a_seed_but_not_out_of_reach(job):
    def body():
        import cloudpickle

        from roundel.keras._version import keras

        own = roundel.shard(batches_class(keras, lambda x: random.Random(1).shuffle(x))())
        own.on_epoch_end()
        own = pickle.loads(cloudpickle.dumps(own))
        lost = roundel.shard(batches_class(keras, lambda x: random.SystemRandom().shuffle(x))())
        with pytest.raises(roundel.UsageError, match="shuffles its order differently on each rank"):
            lost.on_epoch_end()
        return np.concatenate([own[index][0][0].argmax(1) for index in range(len(own))])

    assert sorted(np.concatenate(job.run(body))) == list(range(SAMPLES))
