"""Trains with `fit`: once undisturbed, and once with a kill within the second epoch."""

import horovod.keras as hvd
import numpy as np
from events import RESTART, die_after_commit, tell

from roundel.keras._version import IS_KERAS_3, keras

STEPS = 4


def make_state():
    keras.utils.set_random_seed(hvd.rank())
    # Keras 2 keeps the state of its dropout where nobody can read it.
    dropout = keras.layers.Dropout(0.5 if IS_KERAS_3 else 0, seed=hvd.rank())
    model = keras.Sequential(
        [keras.Input((3,)), keras.layers.Dense(8), dropout, keras.layers.Dense(1)]
    )
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.01)), "mse")
    return hvd.elastic.KerasState(model, batch=0, epoch=0)


def train(state, dies=False):
    def harm(batch, logs):
        if dies and (state.epoch, batch) == (1, 2):
            die_after_commit(STEPS + 2)

    tell("start", step=[state.epoch, state.batch])
    inputs = np.random.default_rng(hvd.rank()).normal(size=(2 * STEPS, 3)).astype(np.float32)
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=harm),
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ]
    state.model.fit(
        inputs,
        inputs[:, :1],
        batch_size=2,
        epochs=3 - state.epoch,
        shuffle=False,
        callbacks=callbacks,
        verbose=0,
    )
    tell("result", weights=[each.tolist() for each in state.model.get_weights()])


hvd.init()
if RESTART == 0:
    undisturbed = make_state()
    undisturbed.sync()
    train(undisturbed)
hvd.elastic.run(train)(make_state(), dies=RESTART == 0)
