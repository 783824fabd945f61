"""The callbacks and value functions, on two ranks."""

import contextlib
import importlib
import io
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel.tensorflow
import roundel.tensorflow.keras as hvd
from roundel.tensorflow.keras import callbacks


def descend(optimizer, epochs, *extra):
    """Takes two steps an epoch down a slope of 1. Returns their rates and sizes, and the logs."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(roundel.tensorflow.DistributedOptimizer(optimizer), lambda y, out: out + y)
    rates, positions = [], [0.0]

    def record(batch, logs):
        rates.append(float(optimizer.learning_rate))
        positions.append(dense.kernel.numpy().item())

    recorder = keras.callbacks.LambdaCallback(on_train_batch_end=record)
    x, y = np.ones((2, 1)), np.full((2, 1), hvd.rank())
    history = model.fit(x, y, 1, epochs, verbose=0, callbacks=[*extra, recorder]).history
    return rates, -np.diff(positions), history


def test_metrics_are_averaged_over_the_ranks_that_have_them(job):
    def work():
        def log(epoch, logs):
            logs.update({"note": "text"} if hvd.rank() == 0 else {"extra": 7})

        logger = keras.callbacks.LambdaCallback(on_epoch_end=log)
        return descend(keras.optimizers.SGD(0.0), 1, logger, callbacks.MetricAverageCallback())[2]

    assert job.run(work) == [{"loss": [0.5], "note": ["text"]}, {"loss": [0.5], "extra": [7]}]


def test_warmup(job):
    def work():
        warmup = callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2, verbose=1)
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            rates, _, history = descend(keras.optimizers.SGD(0.8), 3, warmup)
        assert_allclose(rates, [0.5, 0.6, 0.7, 0.8, 0.8, 0.8], rtol=1e-6)
        assert_allclose(history["lr"], [0.6, 0.8, 0.8], rtol=1e-6)
        return stdout.getvalue()

    assert job.run(work) == ["\nEpoch 2: finished gradual learning rate warmup to 0.8.\n", ""]


@pytest.mark.parametrize("correction", [True, False])
def test_schedule_and_momentum_correction(job, correction):
    def work():
        schedule = callbacks.LearningRateScheduleCallback(
            0.5, 0.5, start_epoch=1, end_epoch=3, momentum_correction=correction
        )
        return descend(keras.optimizers.SGD(1.0, momentum=0.5), 4, schedule)

    rates, steps, _ = job.run(work)[0]
    assert rates == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25]
    # Corrected, a step is the current rate times a velocity that has no rate in it.
    weighted = [
        [rates[i if correction else j] * 0.5 ** (i - j) for j in range(i + 1)] for i in range(8)
    ]
    assert_allclose(steps, [sum(terms) for terms in weighted])


def test_best_model_checkpoint(job, tmp_path):
    def work():
        checkpoint = callbacks.BestModelCheckpoint("loss", save_weights_only=True, mode="max")
        with pytest.raises(ValueError, match="filepath"):
            descend(keras.optimizers.SGD(), 1, checkpoint)
        checkpoint.filepath = str(tmp_path / f"{hvd.rank()}-{{epoch}}.weights.h5")
        descend(keras.optimizers.SGD(), 2, checkpoint)

    job.run(work)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0-1.weights.h5", "1-1.weights.h5"]


def test_value_functions(job):
    def work():
        value = np.array([2.0, 4.0]) + hvd.rank()
        results = hvd.allreduce(value), hvd.allgather(value), hvd.broadcast(value, 1)
        return [each.numpy().tolist() for each in (*results, hvd.reducescatter(value, op=hvd.Sum))]

    assert job.run(work) == [[[2.5, 4.5], [2, 4, 3, 5], [3, 5], [share]] for share in (5, 9)]


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("keras.backend.backend", lambda: "jax", "jax back end"),
        ("keras.__version__", "2.15.0", "needs Keras 3"),
    ],
)
def test_other_keras_is_refused(monkeypatch, target, value, message):
    monkeypatch.delitem(sys.modules, "roundel.keras._backend")
    with mock.patch(target, value), pytest.raises(ImportError, match=message):
        importlib.import_module("roundel.keras._backend")
