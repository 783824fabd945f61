"""Every `fit` starts from one rank's state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from roundel.errors import MismatchError
from tests.python.keras.toolkit import (
    BATCH,
    ON_TENSORFLOW,
    adam,
    assert_replicas_match,
    build_model,
    compiled,
    dataset,
    fit,
    fit_shard,
    hvd,
    is_keras_3,
    keras,
    on_ranks,
    one_process_with_adam,
    sgd,
    shard,
    tf,
)


@on_ranks()
def test_without_a_callback_and_again_in_a_later_fit():
    model = compiled(build_model(hvd.rank(), lazy=True), hvd.DistributedOptimizer(sgd()))
    alone = compiled(build_model(), sgd())
    assert_replicas_match(fit_shard(model, callbacks=[]), fit(alone))

    other = build_model(5).get_weights()
    alone.set_weights(other)
    if hvd.rank() == 0:
        model.set_weights(other)
    expected = fit(alone, initial_epoch=2, epochs=3)
    first = 2 if hvd.rank() == 0 else 0
    assert_replicas_match(fit_shard(model, callbacks=[], initial_epoch=first, epochs=3), expected)


@on_ranks()
def test_a_callback_on_one_rank_names_the_root():
    model = compiled(build_model(1 - hvd.rank()), hvd.DistributedOptimizer(adam()))
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(1)] if hvd.rank() == 0 else []
    assert_replicas_match(fit_shard(model, callbacks=callbacks), one_process_with_adam())


@on_ranks()
def test_unlike_models_are_named():
    layer = keras.layers.Dense(1, use_bias=hvd.rank() == 0, name="only")
    model = compiled(keras.Sequential([keras.Input((3,)), layer]), hvd.DistributedOptimizer(sgd()))
    with pytest.raises(MismatchError, match=r"rank 0 has .*only/bias"):
        fit_shard(model, callbacks=[])


def behind(*first, dtype="float32"):
    return keras.Sequential([keras.Input((3,), dtype=dtype), *first, build_model(lazy=True)])


@on_ranks()
def test_normalization_statistics():
    def adapted(x):
        layer = keras.layers.Normalization()
        layer.adapt(x)
        return behind(layer, keras.layers.Normalization(mean=x[0], variance=x[1] + 1))

    x, _ = dataset()
    model = compiled(adapted(x[hvd.rank() :: 2]), hvd.DistributedOptimizer(sgd()))
    model.predict(x, verbose=0)  # Keras keeps the statistics in what it traces.
    with pytest.raises(MismatchError, match=r"normalization.*mean"):
        hvd.check_replicas(model)
    alone = compiled(adapted(x[::2]), sgd())
    assert_replicas_match(fit_shard(model, callbacks=[]), fit(alone))
    assert_allclose(model.predict(x, verbose=0), alone.predict(x, verbose=0), atol=1e-5)
    hvd.check_replicas(model)


@on_ranks(*ON_TENSORFLOW)
def test_vocabularies_and_bins():
    def adapted(x):
        bins = keras.layers.Discretization(num_bins=6)
        bins.adapt(x**2)
        lookup = keras.layers.IntegerLookup(max_tokens=5, output_mode="tf_idf")
        lookup.set_vocabulary(np.argsort(x[:4, 0]), idf_weights=x[:4, 1] / 9)
        return behind(bins, lookup)

    x, y = dataset()
    model = compiled(adapted(x[hvd.rank() :: 4]), hvd.DistributedOptimizer(sgd(0.01)))
    with pytest.raises(MismatchError, match="discretization"):
        hvd.check_replicas(model)
    alone = compiled(adapted(x[::4]), sgd(0.01))
    data = x * 9, y
    model.fit(*shard(*data), batch_size=BATCH // 2, shuffle=False, verbose=0)
    alone.fit(*data, batch_size=BATCH, shuffle=False, verbose=0)
    assert_allclose(model.predict(x * 9, verbose=0), alone.predict(x * 9, verbose=0), atol=1e-5)
    hvd.check_replicas(model)


@on_ranks(*ON_TENSORFLOW)
def test_the_words_of_a_text_layer():
    text = keras.layers.TextVectorization(output_sequence_length=2)
    text.adapt(["a a b"] if hvd.rank() == 0 else ["c c b"])
    layers = [text, keras.layers.Embedding(4, 1, "ones"), keras.layers.Flatten()]
    model = keras.Sequential([keras.Input((1,), dtype="string"), *layers])
    model.compile(hvd.DistributedOptimizer(sgd()), "mse")
    with pytest.raises(MismatchError, match="vocabulary"):
        hvd.check_replicas(model)
    elastic = hvd.elastic.UpdateBatchStateCallback(hvd.elastic.KerasState(model, batch=0))
    model.fit(tf.constant([["a c"]]), np.ones((1, 2)), verbose=0, callbacks=[elastic])
    assert text.get_vocabulary() == ["", "[UNK]", "a", "b"]
    hvd.check_replicas(model)


def normalizing(x):
    layer = keras.layers.Normalization()
    layer.adapt(x)
    return layer


def fit_on(*data, **options):
    model = compiled(build_model(hvd.rank()), hvd.DistributedOptimizer(sgd()))
    model.fit(*data, verbose=0, **options)


@on_ranks()
def test_statistics_outside_the_model_are_compared():
    x, y = hvd.shard(dataset())
    with pytest.raises(MismatchError, match=r"Normalization layer.*before shard"):
        fit_on(normalizing(x)(x), y)

    layer = normalizing(dataset()[0]) if hvd.rank() == 0 else keras.layers.Normalization()
    applying = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: layer(x))
    with pytest.raises(MismatchError, match="outside the model"):
        fit_on(x, y, callbacks=[applying])


@on_ranks()
def test_layers_outside_the_model_that_do_no_harm():
    whole, _ = dataset()
    x, y = hvd.shard(dataset())
    for_later = behind(normalizing(x))
    alone = compiled(behind(normalizing(x)), sgd())
    alone.fit(x, y, verbose=0)
    if hvd.rank() == 0:
        normalizing(x * 2)(x)
    in_own_order = normalizing(np.random.default_rng(hvd.rank()).permutation(whole))
    fit_on(in_own_order(x), y)
    compiled(for_later, hvd.DistributedOptimizer(sgd())).fit(x, y, verbose=0)
    hvd.check_replicas(for_later)


@on_ranks(*ON_TENSORFLOW)
def test_layers_in_a_pipeline_are_compared():
    x, y = hvd.shard(dataset())

    def fit_behind(layer, inputs):
        pipeline = tf.data.Dataset.from_tensor_slices((inputs, y)).batch(4)
        fit_on(pipeline.map(lambda each, label: (tf.cast(layer(each), "float32"), label)))

    def text(words):
        layer = keras.layers.TextVectorization(output_sequence_length=3)
        layer.adapt([words])
        return layer

    unadapted = keras.layers.Normalization()
    unadapted.build((None, 3))
    sentences = ["a b c"] * len(y)
    fit_behind(text("a a b"), sentences)
    fit_behind(keras.layers.Normalization(mean=1.0, variance=2.0), x)
    for layer, inputs in [
        (text(["a a b", "a b b"][hvd.rank()]), sentences),
        (keras.layers.IntegerLookup(vocabulary=[hvd.rank(), 5]), x.astype("int64")),
        (keras.layers.Normalization(mean=float(hvd.rank()), variance=2.0), x),
        (normalizing(x) if hvd.rank() == 0 else unadapted, x),
    ]:
        with pytest.raises(MismatchError, match=f"the {type(layer).__name__} layer"):
            fit_behind(layer, inputs)


@on_ranks(*ON_TENSORFLOW)
def test_statistics_follow_the_broadcast_of_a_custom_loop():
    import roundel.tensorflow

    x, _ = dataset()
    model = behind(normalizing(x[hvd.rank() :: 2]))
    roundel.tensorflow.broadcast_variables(model.variables, root_rank=0)
    assert_allclose(model.layers[0](x), normalizing(x[::2])(x), atol=1e-6)


@on_ranks()
def test_a_model_reloaded_with_a_plain_optimizer(tmp_path):
    path = str(tmp_path / f"{hvd.rank()}.{'keras' if is_keras_3() else 'h5'}")
    compiled(
        build_model(hvd.rank()), hvd.DistributedOptimizer(adam()), loss="mean_squared_error"
    ).save(path)
    model = keras.models.load_model(path)
    weights = fit_shard(model, callbacks=[hvd.callbacks.MetricAverageCallback()])
    assert_replicas_match(weights, one_process_with_adam())


@on_ranks(*ON_TENSORFLOW)
def test_a_plain_model_without_our_callbacks_is_left_alone():
    def model_with(**options):
        return compiled(behind(keras.layers.BatchNormalization(**options)), sgd())

    if hvd.rank() == 1:
        assert_allclose(fit(model_with(synchronized=True)), fit(model_with()), atol=1e-4)
