"""`hvd.elastic` within one run. Restarts are tested in ../elastic."""

import numpy as np
import pytest


def train(interrupted_at, order, by_initial_epoch, steps_per_execution, passes=1):
    """Returns the weights, and the epoch and batch at each start."""
    import horovod.tensorflow.keras as hvd
    from horovod.common.exceptions import HorovodInternalError

    from roundel.keras._version import keras

    keras.utils.set_random_seed(hvd.rank())
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.Adam(0.1), backward_passes_per_step=passes
    )
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    inputs = np.random.default_rng(hvd.rank()).normal(size=(12, 3)).astype(np.float32)
    state = hvd.elastic.KerasState(model, batch=0, epoch=0)
    pending, starts = list(interrupted_at), []

    def interrupt(batch, logs):
        if pending and (state.epoch, batch) >= pending[0]:
            pending.pop(0)
            raise HorovodInternalError

    callbacks = [
        hvd.elastic.CommitStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
    ][::order]

    @hvd.elastic.run
    def fit(state):
        starts.append((state.epoch, state.batch))
        first = state.epoch if by_initial_epoch else 0
        model.fit(
            inputs,
            inputs[:, :1],
            batch_size=2,
            initial_epoch=first,
            epochs=first + 3 - state.epoch,
            shuffle=False,
            callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=interrupt), *callbacks],
            verbose=0,
        )

    fit(state)
    assert (state.epoch, state.batch) == (3, 0)
    return [each.tolist() for each in model.get_weights()], starts


@pytest.mark.parametrize(
    ("options", "interrupted_at", "resumed_at"),
    [
        ((1, False, 1), [(0, 1), (1, 0), (1, 5)], [(0, 0), (1, 0), (1, 4)]),
        ((-1, True, 1), [(1, 3), (2, 2)], [(1, 2), (2, 1)]),
        ((1, False, 4), [(1, 5)], [(1, 3)]),
        ((1, False, 1, 3), [(1, 5)], [(1, 2)]),
    ],
)
def test_an_interrupted_fit_trains_on_each_batch_once(job, options, interrupted_at, resumed_at):
    undisturbed = job.run(train, [], *options)[0][0]
    assert job.run(train, interrupted_at, *options) == [(undisturbed, [(0, 0), *resumed_at])] * 2


def test_bad_arguments(job):
    def check():
        import horovod.keras as hvd

        from roundel.keras._version import keras

        with pytest.raises(ValueError, match="must be built first"):
            hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))
        state = hvd.elastic.KerasState(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
        with pytest.raises(ValueError, match="made with batch=0"):
            hvd.elastic.UpdateBatchStateCallback(state)
        with pytest.raises(ValueError, match="batches_per_commit must be a positive integer"):
            hvd.elastic.CommitStateCallback(state, 0)

    job.run(check)
