"""Training on a device and many ranks, beside training in one process on the joined batch."""

import numpy as np

import roundel

STEPS = 3
ROWS = 4


def batch_of(step, ranks):
    """Inputs and targets for those ranks' samples, end to end."""
    rows = [np.random.default_rng([step, rank]).normal(size=(ROWS, 4)) for rank in ranks]
    joined = np.concatenate(rows)
    return joined[:, :3], joined[:, 3:]


def check_keras_fit(**options):
    """Trains on Keras' default device. Returns a weight, as the back end's own tensor."""
    import keras

    import roundel.keras as hvd

    def fit(ranks, distribute, callbacks):
        keras.utils.set_random_seed(ranks[0])
        layers = [keras.layers.Dense(4, activation="tanh"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile(distribute(keras.optimizers.SGD(0.1, momentum=0.9)), "mse", **options)
        batches = zip(*(batch_of(step, ranks) for step in range(STEPS)), strict=True)
        inputs, targets = (np.concatenate(each).astype("float32") for each in batches)
        model.fit(inputs, targets, ROWS * len(ranks), 2, 0, callbacks, shuffle=False)
        return model

    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    model = fit([roundel.rank()], hvd.DistributedOptimizer, [broadcast])
    hvd.check_replicas(model)
    expected = fit(range(roundel.size()), lambda optimizer: optimizer, [])
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    return model.weights[0].value
