"""Ranks whose shards or decisions differ stay together."""

import numpy as np

import roundel
from tests.python.keras.toolkit import (
    BATCH,
    adam,
    assert_replicas_match,
    build_model,
    compiled,
    dataset,
    fit,
    fit_shard,
    hvd,
    keras,
    on_ranks,
    one_process_with_adam,
    sgd,
    shard,
    weights_of,
)


def without_rank_0_from(step, x, y):
    """Sample weights for one process: a rank that has run out counts as zeros."""
    rows = np.arange(len(x))
    return ((rows % 2 == 1) | (rows < step * BATCH)).astype(np.float32)


@on_ranks()
def test_unequal_shards_then_join():
    x, y = dataset()
    weights = without_rank_0_from(1, x, y)
    expected = fit(compiled(build_model(embedding=True), sgd()), sample_weight=weights, epochs=2)

    model = compiled(build_model(hvd.rank(), embedding=True), hvd.DistributedOptimizer(sgd()))
    own = [each[: BATCH // 2 if hvd.rank() == 0 else None] for each in shard(x, y)]
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ]
    fit(model, own, BATCH // 2, epochs=2, callbacks=callbacks, validation_data=(x, y))
    assert hvd.join() in (0, 1)
    assert_replicas_match(weights_of(model), expected)
    hvd.check_replicas(model)


@on_ranks()
def test_join_covers_one_process_set():
    second = hvd.add_process_set([1])
    if hvd.rank() == 1:
        assert hvd.join(process_set=second) == 1
    hvd.remove_process_set(second)


@on_ranks()
def test_unequal_numbers_of_epochs():
    x, y = (np.concatenate([each, each]) for each in dataset())
    expected = fit(
        compiled(build_model(), sgd()), (x, y), sample_weight=without_rank_0_from(3, x, y)
    )
    model = compiled(build_model(), hvd.DistributedOptimizer(sgd()))
    assert_replicas_match(fit_shard(model, epochs=1 + hvd.rank()), expected)


@on_ranks()
def test_early_stopping_on_one_rank_stops_all_with_its_best_weights():
    def worsen(epoch, logs):
        logs["score"] = float(epoch)

    deciding = [
        keras.callbacks.LambdaCallback(on_epoch_end=worsen),
        keras.callbacks.EarlyStopping("score", mode="min", patience=2, restore_best_weights=True),
    ]
    model = compiled(build_model(), hvd.DistributedOptimizer(adam()))
    weights = fit_shard(model, epochs=9, callbacks=deciding if hvd.rank() == 1 else [])
    assert model.history.epoch == [0, 1, 2]
    assert_replicas_match(weights, one_process_with_adam())


@on_ranks()
def test_a_stop_within_an_epoch_ends_training_with_that_batch():
    def stop(batch, logs):
        model.stop_training = hvd.rank() == 0

    expected = fit(compiled(build_model(), sgd()), [each[:BATCH] for each in dataset()])
    model = compiled(build_model(), hvd.DistributedOptimizer(sgd()))
    stopper = keras.callbacks.LambdaCallback(on_train_batch_begin=stop)
    assert_replicas_match(fit_shard(model, epochs=9, callbacks=[stopper]), expected)
    assert roundel.allgather_object(model.history.epoch) == [[0], [0]]
