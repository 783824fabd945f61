"""Whichever ranks hold the callbacks, `fit` does what one process would."""

import csv

import numpy as np
import pytest
from numpy.testing import assert_allclose

import roundel
from roundel.errors import MismatchError
from tests.python.keras.toolkit import (
    BATCH,
    ON_TENSORFLOW,
    array,
    assert_replicas_match,
    build_model,
    compiled,
    current,
    dataset,
    fit,
    fit_shard,
    hvd,
    is_keras_3,
    keras,
    on_ranks,
    sgd,
    shard,
    weights_of,
)


def distributed(seed=0, optimizer=None, **options):
    model = build_model(seed + hvd.rank())
    return compiled(model, hvd.DistributedOptimizer(optimizer or sgd()), **options)


def assert_same_history(model, alone):
    ours, theirs = model.history.history, alone.history.history
    for key in ours.keys() | {key for key in theirs if key not in ("lr", "learning_rate")}:
        assert_allclose(ours[key], theirs[key], rtol=1e-4, err_msg=key)


@on_ranks()
def test_metrics_are_those_of_the_joined_data():
    class Assigned(keras.metrics.Metric):
        """Assigns its state, which must not be added up."""

        def __init__(self):
            super().__init__(name="assigned")
            self.value = self.add_weight(name="value", shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(3.0)

        def result(self):
            return self.value + 0

    def model_with(wrap):
        kinds = keras.metrics
        metrics = [kinds.AUC(name="auc"), kinds.RootMeanSquaredError(), Assigned()]
        model = keras.Sequential([build_model(), keras.layers.Activation("sigmoid")])
        return compiled(model, wrap(sgd(0.0)), metrics=[*metrics, kinds.TruePositives(0.1, "hits")])

    x, y = dataset()
    data = x, y.round()
    alone = model_with(lambda each: each)
    fit(alone, data, validation_data=data)

    model = model_with(hvd.DistributedOptimizer)
    own = tuple(each[:7] if hvd.rank() == 0 else each[7:] for each in data)
    for validation in (own, data, data if hvd.rank() == 1 else None):
        seen = []
        first = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs, to=seen: to.append({**logs})
        )
        last = [hvd.callbacks.MetricAverageCallback()] if hvd.rank() == 0 else []
        fit(model, own, 5, validation_data=validation, callbacks=[first, *last])
        assert_same_history(model, alone)
        assert seen == [{key: values[0] for key, values in model.history.history.items()}]


@on_ranks()
def test_what_a_callback_logs_is_the_jobs_for_the_next():
    seen = []
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(own=hvd.rank())),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: hvd.allreduce(1.0)),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(logs["own"])),
    ]
    if hvd.rank() == 0:
        callbacks.insert(0, keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: None))
    count = [2, 6][hvd.rank()]
    fit(distributed(), [each[:count] for each in dataset()], callbacks=callbacks)
    assert seen == [0.75]


@pytest.mark.parametrize("holders", [(0,), (0, 1)], ids=str)
@on_ranks()
def test_plateau_schedule_and_best_weights(holders):
    def callbacks():
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.1),
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.05),
            keras.callbacks.EarlyStopping(min_delta=0.05, patience=9, restore_best_weights=True),
        ]

    x, y = dataset()
    alone = compiled(build_model(), sgd())
    expected = fit(alone, epochs=5, validation_data=(x, 1 - y), callbacks=callbacks())
    assert array(alone.optimizer.learning_rate) < 0.03
    model = distributed()
    own = callbacks() if hvd.rank() in holders else []
    weights = fit_shard(model, epochs=5, validation_data=tuple(shard(x, 1 - y)), callbacks=own)
    assert_replicas_match(weights, expected)
    assert_same_history(model, alone)
    hvd.check_replicas(model)


@on_ranks()
def test_rates_that_one_rank_sets_at_each_batch():
    def callbacks(model):
        def follow_loss(batch, logs):
            current(model).optimizer.learning_rate = 0.02 + 0.02 * logs["loss"]

        return [
            hvd.callbacks.LearningRateScheduleCallback(0.05, 0.5, end_epoch=1, staircase=False),
            keras.callbacks.LambdaCallback(on_train_batch_end=follow_loss),
        ]

    own_ranks = [hvd.add_process_set([each]) for each in range(2)]
    optimizer = hvd.DistributedOptimizer(sgd(), process_set=own_ranks[hvd.rank()])
    alone, model = compiled(build_model(), optimizer), distributed()
    expected = fit(alone, epochs=3, callbacks=callbacks(alone))
    for each in own_ranks:
        hvd.remove_process_set(each)
    own = callbacks(model) if hvd.rank() == 1 else []
    assert_replicas_match(fit_shard(model, epochs=3, callbacks=own), expected)


@pytest.mark.parametrize("at_once", [1, 2])
@on_ranks()
def test_warmup_with_unequal_numbers_of_batches(at_once):
    model, rates = distributed(steps_per_execution=at_once), []

    def note(batch, logs):
        rates.append(array(current(model).optimizer.learning_rate).item())

    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=1),
        keras.callbacks.LambdaCallback(on_train_batch_end=note),
    ]
    fit(model, [each[: 3 + hvd.rank()] for each in dataset()], 1, callbacks=callbacks)
    assert_allclose(rates, [0.05, 0.06, 0.07, 0.08][: 3 + hvd.rank() : at_once], rtol=1e-6)
    hvd.check_replicas(model)


@on_ranks()
def test_batch_statistics_are_one_set_and_are_restored_with_the_best_weights():
    norm = keras.layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input((3,)), norm, build_model(lazy=True)])
    compiled(model, hvd.DistributedOptimizer(sgd()))

    def score(epoch, logs):
        by_epoch.append(weights_of(model))
        logs["score"] = abs(epoch - 1)

    by_epoch, callbacks = [], [keras.callbacks.LambdaCallback(on_epoch_end=score)]
    if hvd.rank() == 1:
        stopper = keras.callbacks.EarlyStopping(
            "score", 0, 2, mode="min", restore_best_weights=True
        )
        callbacks.append(stopper)
    assert_replicas_match(fit_shard(model, epochs=9, callbacks=callbacks), by_epoch[1], atol=0)
    mean = 0
    for batch in 2 * np.split(dataset()[0], 3):
        mean = (mean + batch.mean(axis=0)) / 2
    assert_allclose(array(norm.moving_mean), mean, rtol=1e-5)


class Interrupted(Exception):
    pass


def interrupt_at(when):
    def interrupt(epoch, logs):
        if epoch == when:
            raise Interrupted

    return keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)


@pytest.mark.parametrize("holders", [(1,), (0, 1)], ids=str)
@on_ranks()
def test_a_backup_resumes_all_ranks(holders, tmp_path):
    def train(seed, *more):
        model = distributed(seed)
        backup = [keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))]
        fit_shard(model, epochs=4, callbacks=[*more, *backup * (hvd.rank() in holders)])
        return model

    with pytest.raises(Interrupted):
        train(0, interrupt_at(2))
    model = train(7)
    assert model.history.epoch == [2, 3]
    assert_replicas_match(weights_of(model), fit(compiled(build_model(), sgd()), epochs=4))
    assert not list(tmp_path.rglob("*.*"))


@on_ranks()
def test_all_ranks_name_one_file(tmp_path):
    model, path, saves = distributed(), str(tmp_path / "new" / "best.weights.h5"), []
    save = model.save_weights
    vars(model)["save_weights"] = lambda *each, **more: saves.append(save(*each, **more))
    checkpoint = keras.callbacks.ModelCheckpoint(path, "loss", 0, True, save_weights_only=True)
    log = keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True)
    weights = fit_shard(model, epochs=2, callbacks=[checkpoint, log])
    assert len(saves) == [2, 0][hvd.rank()]
    assert checkpoint.best == pytest.approx(model.history.history["loss"][1])
    assert log.filename == str(tmp_path / "log.csv")
    with (tmp_path / "log.csv").open() as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    assert losses == model.history.history["loss"]
    loaded = distributed(3)
    loaded.load_weights(path)
    assert_replicas_match(weights_of(loaded), weights, atol=0)


def with_a_local_layer(seed=0):
    model = build_model(seed + hvd.rank())
    return compiled(model, hvd.PartialDistributedOptimizer(sgd(), local_layers=model.layers[0]))


@on_ranks()
def test_callbacks_on_rank_0_keep_every_ranks_own_weights(tmp_path):
    path = str(tmp_path / "{epoch}.weights.h5")

    def train(model, *more):
        def score(epoch, logs):
            by_epoch[epoch], logs["score"] = weights_of(model), epoch

        callbacks = [*more, keras.callbacks.LambdaCallback(on_epoch_end=score)]
        if hvd.rank() == 0:
            callbacks += [
                keras.callbacks.EarlyStopping("score", 0, 1, mode="min", restore_best_weights=True),
                keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
                keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
            ]
        return fit_shard(model, epochs=9, callbacks=callbacks)

    by_epoch = {}
    assert_allclose(train(with_a_local_layer()), by_epoch[0], rtol=0)
    unbroken = by_epoch[1]
    assert len(set(roundel.allgather_object(unbroken.tobytes()))) == 2
    with pytest.raises(Interrupted):
        train(with_a_local_layer(), interrupt_at(1))
    assert_allclose(train(with_a_local_layer(5)), unbroken, atol=1e-6)

    model = with_a_local_layer(5)
    if not is_keras_3():
        model.optimizer.build(model.trainable_weights)
    model.load_weights(path.format(epoch=2))
    assert_allclose(weights_of(model), unbroken, atol=1e-6)
    model.load_weights(path.format(epoch=1 + hvd.rank()))
    with pytest.raises(MismatchError, match="parts of different checkpoints"):
        fit_shard(model, callbacks=[])


@on_ranks()
def test_replacing_one_ranks_own_weights_is_refused():
    model = with_a_local_layer()
    first = model.get_weights()
    undo = keras.callbacks.LambdaCallback(on_train_end=lambda logs: model.set_weights(first))
    with pytest.raises(MismatchError, match="give that callback to every rank"):
        fit_shard(model, callbacks=[undo] if hvd.rank() == 0 else [])


@on_ranks()
def test_a_short_fit_ends_with_a_comparison_that_best_weights_do_not_hide():
    model = distributed()

    def disturb(batch, logs):
        if hvd.rank() == 1:
            bias = current(model).layers[-1].bias
            bias.assign(bias + 1)

    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=disturb),
        keras.callbacks.EarlyStopping("loss", restore_best_weights=True),
    ]
    with pytest.raises(MismatchError, match="the replicas differ"):
        fit_shard(model, epochs=2, callbacks=callbacks)


@on_ranks(*ON_TENSORFLOW)
def test_synchronized_batch_normalization():
    def model_with(optimizer):
        norm = keras.layers.BatchNormalization(momentum=0.5, synchronized=True)
        first, last = build_model(lazy=True).layers
        return compiled(keras.Sequential([keras.Input((3,)), first, norm, last]), optimizer)

    expected = fit(model_with(sgd()), batch=BATCH)
    assert_replicas_match(fit_shard(model_with(hvd.DistributedOptimizer(sgd()))), expected, 1e-4)


@on_ranks(*ON_TENSORFLOW)
def test_best_weights_and_backups_of_sharded_tables(tmp_path):
    import roundel.tensorflow.embedding as dmp

    def train(*more):
        tables = dmp.DistributedEmbedding([dmp.Embedding(10, 2, combiner="sum") for _ in range(2)])
        ids = keras.Input((3,), dtype="int64")
        model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.add(tables([ids, ids]))))
        compiled(model, dmp.DistributedOptimizer(sgd()))

        def everything():
            parts = [*tables.get_weights(all_ranks=True), *model.layers[-1].get_weights()]
            return np.concatenate([each.ravel() for each in parts])

        def score(epoch, logs):
            by_epoch[epoch], logs["score"] = everything(), epoch

        callbacks = [*more, keras.callbacks.LambdaCallback(on_epoch_end=score)]
        if hvd.rank() == 0:
            callbacks += [
                keras.callbacks.EarlyStopping("score", 0, 1, mode="min", restore_best_weights=True),
                keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
            ]
        fit_shard(model, epochs=9, callbacks=callbacks)
        return everything()

    by_epoch = {}
    with pytest.raises(Interrupted):
        train(interrupt_at(1))
    resumed_from = []
    watcher = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: resumed_from.append(watcher.model.get_weights())
    )
    weights = train(watcher)
    assert_replicas_match(weights, by_epoch[1], atol=0)
    assert np.abs(by_epoch[2] - by_epoch[1]).max() > 1e-3
    own = np.concatenate([each.ravel() for each in resumed_from[0]])
    assert len(own) == 23
    assert np.isin(own, by_epoch[0]).all()
