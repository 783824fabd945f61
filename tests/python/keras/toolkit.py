"""Models, data and training loops that work with every Keras. Only the ranks import Keras."""

import functools
import importlib
import inspect
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel

BATCH = 12
KERAS_3 = ("tensorflow", "torch", "jax")
ON_TENSORFLOW = ("tensorflow", "keras2")


class _Module:
    """Imported at first use, so that pytest's own process needs no framework."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):
            raise AttributeError(attribute)
        legacy = self._name == "keras" and "TF_USE_LEGACY_KERAS" in os.environ
        return getattr(importlib.import_module("tf_keras" if legacy else self._name), attribute)


keras, hvd = _Module("keras"), _Module("roundel.keras")
tf, torch, jax = _Module("tensorflow"), _Module("torch"), _Module("jax")


def on_ranks(*flavors):
    """Makes a test's body run on each rank of the shared job, for these flavors or for all."""

    def decorate(body):
        @functools.wraps(body)
        def test(job, flavor, **arguments):
            if flavors and flavor not in flavors:
                pytest.skip(f"does not apply to {flavor}")
            job.run(body, **arguments)

        names = ["job", "flavor", *inspect.signature(body).parameters]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return test

    return decorate


def is_keras_3():
    return hasattr(keras, "ops")


def array(value):
    return np.asarray(keras.ops.convert_to_numpy(value) if is_keras_3() else value)


def build_model(seed=0, lazy=False, embedding=False, dtype=None):
    """Seeds are explicit, so that the weights do not depend on when the model is built."""
    layers, normal = keras.layers, keras.initializers.RandomNormal
    if embedding:
        first = [layers.Embedding(10, 4, embeddings_initializer=normal(0, 0.5, seed + 1))]
        first.append(layers.Flatten())
    else:
        first = [layers.Dense(4, "tanh", kernel_initializer=normal(0, 0.1, seed + 1), dtype=dtype)]
    stack = [*first, layers.Dense(1, kernel_initializer=normal(0, 0.5, seed + 10), dtype=dtype)]
    return keras.Sequential(stack if lazy else [keras.Input((3,)), *stack])


def current(model):
    """Within an epoch on JAX, a model's variables are empty until they are asked for."""
    if keras.backend.backend() == "jax":
        model.jax_state_sync()
    return model


def compiled(model, optimizer, loss="mse", **options):
    model.compile(optimizer, loss, **options)
    return model


def adam(family=None):
    return (family or keras.optimizers).Adam(0.01, epsilon=1e-3, global_clipnorm=0.5)


def sgd(rate=0.05, **options):
    return keras.optimizers.SGD(rate, momentum=0.5, **options)


def dataset(steps=3):
    random = np.random.default_rng(0)
    x = random.integers(0, 10, (steps * BATCH, 3)).astype(np.float32)
    return x, random.random((steps * BATCH, 1), np.float32)


def shard(*arrays):
    return [each[roundel.rank() :: roundel.size()] for each in arrays]


def weights_of(model):
    return np.concatenate([weight.astype(np.float32).ravel() for weight in model.get_weights()])


def fit(model, data=None, batch=BATCH, **options):
    """One plain process on the joined batches."""
    model.fit(*(data or dataset()), batch_size=batch, shuffle=False, verbose=0, **options)
    return weights_of(model)


def fit_shard(model, data=None, callbacks=None, **options):
    if callbacks is None:
        callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    batch = BATCH // roundel.size()
    return fit(model, shard(*(data or dataset())), batch, callbacks=callbacks, **options)


@functools.cache
def one_process_with_adam():
    return fit(compiled(build_model(), adam()))


def assert_replicas_match(weights, expected, atol=1e-5):
    assert len(set(roundel.allgather_object(weights.tobytes()))) == 1
    assert_allclose(weights, expected, atol=atol)


def loss_of(model, x, y):
    error = model(x) - (keras.ops.convert_to_tensor(y) if is_keras_3() else y)
    return (keras.ops.mean if is_keras_3() else tf.reduce_mean)(error * error)


def gradients_of(model, variables, x, y):
    """This rank's gradients, the way each back end's own training loops get them."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        return tape.gradient(loss, variables)
    if backend == "torch":
        return torch.autograd.grad(loss_of(model, x, y), [each.value for each in variables])

    def loss_at(values):
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return loss_of(model, x, y)

    return jax.grad(loss_at)([each.value for each in variables])


def batches(sharded, steps=3):
    x, y = dataset(steps)
    for rows in np.split(np.arange(len(x)), steps):
        yield shard(x[rows], y[rows]) if sharded else (x[rows], y[rows])
