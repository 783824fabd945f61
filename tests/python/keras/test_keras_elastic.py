"""`hvd.elastic` within one run. Restarts are tested in ../elastic."""

import numpy as np
import pytest

from tests.python.keras.toolkit import current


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


@pytest.mark.parametrize("kind", ["arrays", "batches", "batches that shuffle themselves"])
def test_shuffled_epochs_train_on_each_sample_once(job, kind):
    def check():
        import horovod.keras as hvd
        from horovod.common.exceptions import HorovodInternalError

        from roundel.keras._version import keras

        random = np.random.default_rng(0)
        # Sample i adds 1 to weight i whenever it is trained on.
        x, y = np.eye(24)[hvd.rank() :: 2], np.zeros((12, 1))
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((24,)), layer])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(4.0)), lambda _, out: -out)
        state = hvd.elastic.KerasState(model, epoch=0)
        pending, orders = [(0, 2), (1, 1), (1, 4)], [[], []]

        class Batches(keras.utils.Sequence):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                return x[2 * index : 2 * index + 2], y[:2]

        class Shuffling(Batches):
            def on_epoch_end(self):
                random.shuffle(x)

        def interrupt(batch, logs):
            if pending and (state.epoch, batch) == pending[0]:
                pending.pop(0)
                if "shuffle" in kind:
                    random.shuffle(x)
                raise HorovodInternalError
            if batch == 0 and not orders[state.epoch]:
                orders[state.epoch] = (
                    current(model).get_weights()[0].ravel() - state.epoch
                ).tolist()

        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_end=interrupt),
            hvd.elastic.CommitStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
        ]
        data = {"x": Batches() if kind == "batches" else Shuffling()}
        data = {"x": x, "y": y, "batch_size": 2} if kind == "arrays" else data
        hvd.elastic.run(
            lambda state: model.fit(**data, epochs=2 - state.epoch, callbacks=callbacks, verbose=0)
        )(state)
        assert not pending
        assert orders[0] != orders[1]
        return model.get_weights()[0].ravel().tolist()

    assert job.run(check) == [[2] * 24] * 2


def test_which_tf_datasets_can_be_resumed_within_an_epoch(job, flavor):
    def check():
        import tensorflow as tf

        from roundel.keras._fixed_order import has_fixed_order

        rows = tf.data.Dataset.from_tensor_slices([1, 2, 3])
        nested = rows.flat_map(tf.autograph.experimental.do_not_convert(lambda _: rows.shuffle(3)))
        return [
            has_fixed_order(each.shard(2, 0).batch(2)) for each in (rows, rows.shuffle(3), nested)
        ]

    if flavor not in ("tensorflow", "keras2"):
        pytest.skip(f"does not apply to {flavor}")
    assert job.run(check)[0] == [True, False, False]


def test_restarts_with_other_numbers_of_ranks_use_each_sample_once(job):
    def check():
        from roundel.keras._sample_order import Span, remaining_batches

        random = np.random.default_rng(0)
        for _ in range(200):
            samples, batch_size = int(random.integers(20, 90)), int(random.integers(1, 6))
            shuffle, past, seen = bool(random.integers(2)), [], []
            for is_last in (False, False, True):
                size = int(random.integers(1, 6))
                counts = tuple(len(range(each, samples, size)) for each in range(size))
                span = Span(
                    counts, tuple(-(-n // batch_size) for n in counts), batch_size, 1, shuffle
                )
                dealt = [remaining_batches(3, past, span, each) for each in range(size)]
                trained = samples if is_last else int(random.integers(min(map(len, dealt)) + 1))
                for rank, batches in enumerate(dealt):
                    assert len(batches) <= span.steps[rank]
                    assert all(0 < len(each) <= batch_size for each in batches)
                    seen += [i * size + rank for each in batches[:trained] for i in each]
                past.append(span._replace(trained=trained))
            assert sorted(seen) == list(range(samples))

    job.run(check)


def test_a_fit_that_would_repeat_its_epochs_is_refused(job):
    def check():
        import horovod.keras as hvd
        from horovod.common.exceptions import HorovodInternalError

        from roundel.keras._version import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")
        state, pending, x = hvd.elastic.KerasState(model, epoch=0), [1], np.ones((2, 1))

        def interrupt(epoch, logs):
            if epoch in pending:
                pending.clear()
                raise HorovodInternalError

        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_begin=interrupt),
            hvd.elastic.CommitStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
        ]

        @hvd.elastic.run
        def fit(state, **options):
            model.fit(x, x, epochs=3, callbacks=callbacks, verbose=0, **options)
            return state.epoch

        with pytest.raises(ValueError, match=r"1 of the 3 epochs .* initial_epoch=state\.epoch"):
            fit(state)
        return fit(state, initial_epoch=state.epoch), fit(state)

    assert job.run(check) == [(3, 6)] * 2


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
