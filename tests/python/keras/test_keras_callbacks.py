"""The callbacks, on two ranks."""

import contextlib
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.python.keras.toolkit import array, hvd, is_keras_3, keras, on_ranks


def descend(optimizer, epochs, *extra, **options):
    """Takes two steps an epoch down a slope of 1. Returns their rates and sizes, and the logs."""
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(hvd.DistributedOptimizer(optimizer), lambda y, out: out + y)
    rates, positions = [], [0.0]

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            positions.append(self.model.get_weights()[0].item())
            rates.append(float(array(optimizer.learning_rate)))

    x, y = np.ones((2, 1), np.float32), np.full((2, 1), hvd.rank(), np.float32)
    callbacks = [*extra, Recorder()]
    history = model.fit(x, y, 1, epochs, verbose=0, callbacks=callbacks, **options).history
    return rates, -np.diff(positions), history


@on_ranks()
def test_metrics_are_averaged_over_the_ranks_that_have_them():
    own = [{"note": "text"}, {"extra": 7}][hvd.rank()]
    logger = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(own))
    history = descend(keras.optimizers.SGD(0.0), 1, logger, hvd.callbacks.MetricAverageCallback())[
        2
    ]
    assert history == {"loss": [0.5]} | {key: [value] for key, value in own.items()}


@on_ranks()
def test_metrics_weighted_by_sample_count():
    count = [3, 5][hvd.rank()]
    callback = hvd.callbacks.MetricAverageCallback(samples=count, validation_samples=8 - count)
    logs = {"loss": 8.0 * hvd.rank(), "val_loss": 8.0 * hvd.rank()}
    callback.on_epoch_end(0, logs)
    assert logs == {"loss": 5, "val_loss": 3}
    with pytest.raises(ValueError, match="samples"):
        hvd.callbacks.MetricAverageCallback(samples=-1)


@on_ranks()
def test_warmup():
    warmup = hvd.callbacks.LearningRateWarmupCallback(0.8, warmup_epochs=2, verbose=1)
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        rates, _, history = descend(keras.optimizers.SGD(0.8), 3, warmup)
    assert_allclose(rates, [0.5, 0.6, 0.7, 0.8, 0.8, 0.8], rtol=1e-6)
    assert_allclose(history["lr"], [0.6, 0.8, 0.8], rtol=1e-6)
    message = "\nEpoch 2: finished gradual learning rate warmup to 0.8.\n"
    assert stdout.getvalue() == (message if hvd.rank() == 0 else "")


@pytest.mark.parametrize("correction", [True, False])
@on_ranks()
def test_schedule_and_momentum_correction(correction):
    for family in [keras.optimizers] + ([] if is_keras_3() else [keras.optimizers.legacy]):
        schedule = hvd.callbacks.LearningRateScheduleCallback(
            0.5, 0.5, start_epoch=1, end_epoch=3, momentum_correction=correction
        )
        rates, steps, _ = descend(family.SGD(1.0, momentum=0.5), 4, schedule)
        assert rates == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25]
        # Corrected, a step is the current rate times a velocity that has no rate in it.
        weighted = [
            [rates[i if correction else j] * 0.5 ** (i - j) for j in range(i + 1)] for i in range(8)
        ]
        assert_allclose(steps, [sum(terms) for terms in weighted])


@on_ranks()
def test_best_model_checkpoint(tmp_path):
    checkpoint = hvd.callbacks.BestModelCheckpoint("loss", save_weights_only=True, mode="max")
    with pytest.raises(ValueError, match="filepath"):
        descend(keras.optimizers.SGD(), 1, checkpoint)
    checkpoint.filepath = str(tmp_path / f"{hvd.rank()}-{{epoch}}.weights.h5")
    descend(keras.optimizers.SGD(), 2, checkpoint)
    assert [path.name for path in tmp_path.glob(f"{hvd.rank()}-*")] == [
        f"{hvd.rank()}-1.weights.h5"
    ]


@on_ranks()
def test_a_custom_loop_that_calls_its_callbacks_gets_the_broadcast_once():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(1)
    callbacks = keras.callbacks.CallbackList([broadcast], model=model)
    own = [np.full((1, 1), hvd.rank(), np.float32)]
    model.set_weights(own)
    callbacks.on_train_begin()
    callbacks.on_train_batch_begin(0)
    callbacks.on_train_batch_end(0, {})
    assert model.get_weights()[0].item() == 1
    model.set_weights(own)
    callbacks.on_train_batch_begin(1)
    callbacks.on_train_batch_end(1, {})
    assert model.get_weights()[0].item() == hvd.rank()
