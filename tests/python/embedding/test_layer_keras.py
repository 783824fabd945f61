import tempfile

import numpy as np
import pytest

import roundel
from tests.python.embedding import kit


def on_ranks(test):
    """Makes a test of a function that takes `tf` and the embedding module, on three ranks."""

    def on_rank():
        from tests.python.embedding.with_keras import dmp, tf

        test(tf, dmp)

    @pytest.mark.parametrize("flavor", ["keras", pytest.param("keras2", marks=pytest.mark.long)])
    def run(flavor, request):
        request.getfixturevalue(f"{flavor}_job").run(on_rank)

    return run


@on_ranks
def test_a_graph_trains_like_the_unsharded_model(tf, dmp):
    from tests.python.embedding import with_keras

    def wrap(step):
        return tf.function(step, autograph=False, reduce_retracing=True)

    for slicing in ("mixed", "owners_columns"):
        kit.check_training(with_keras, kit.SLICINGS[slicing], wrap=wrap)


@on_ranks
def test_fit_with_adam_and_regularizers_equals_the_unsharded_model(tf, dmp):
    keras = tf.keras

    def tables():
        return [
            dmp.Embedding(30, 4, embeddings_regularizer=keras.regularizers.L2(0.3), combiner="sum"),
            dmp.Embedding(9, 4, activity_regularizer=keras.regularizers.L2(0.2), combiner="mean"),
            dmp.Embedding(3, 4, embeddings_regularizer=keras.regularizers.L1(0.1), combiner="sum"),
            dmp.Embedding(8, 4, combiner="sum", trainable=False),
        ]

    def model_of(embed, optimizer):
        inputs = [keras.Input((3,), dtype="int64") for _ in range(4)]
        joined = keras.layers.Concatenate()(embed(inputs))
        model = keras.Model(inputs, keras.layers.Dense(1)(joined))
        model.compile(optimizer, "mse")
        return model

    def fit(model, own, callbacks=()):
        generator = np.random.default_rng(0)
        ids, targets = generator.integers(3, size=(4, 6, 3)), generator.normal(size=(6, 1))
        model.fit(list(ids[:, own]), targets[own], epochs=3, verbose=0, callbacks=list(callbacks))

    keras.utils.set_random_seed(0)
    whole = tables()
    plain = model_of(lambda ids: [whole[i](ids[i]) for i in range(4)], keras.optimizers.Adam(0.1))
    keras.utils.set_random_seed(1 + roundel.rank())
    first = dmp.DistributedEmbedding(tables()[:2], row_slice_threshold=100)
    second = dmp.DistributedEmbedding(tables()[2:], data_parallel_threshold=12)
    optimizer = dmp.DistributedOptimizer(keras.optimizers.Adam(0.1))
    sharded = model_of(lambda ids: [*first(ids[:2]), *second(ids[2:])], optimizer)
    first.set_weights([each.get_weights()[0] for each in whole[:2]])
    second.set_weights([each.get_weights()[0] for each in whole[2:]])
    if roundel.rank() == 0:
        sharded.layers[-1].set_weights(plain.layers[-1].get_weights())

    fit(sharded, kit.own_samples(), [dmp.BroadcastGlobalVariablesCallback(0)])
    fit(plain, slice(None))
    dmp.broadcast_variables([*sharded.weights, *optimizer.variables])
    got = [*first.get_weights(True), *second.get_weights(True), *sharded.layers[-1].get_weights()]
    kit.assert_close(
        got, [each for layer in (*whole, plain.layers[-1]) for each in layer.get_weights()]
    )


@on_ranks
def test_two_layers_return_their_gradients_in_one_order(tf, dmp):
    layers = [dmp.DistributedEmbedding([dmp.Embedding(4, 3, "zeros")]) for _ in range(2)]
    variables = [layer.trainable_weights[0] for layer in layers]

    def differentiate():
        with tf.GradientTape() as tape:
            losses = [(i + 1) * layer([tf.constant([2])])[0] for i, layer in enumerate(layers)]
        # A tape by itself would go by the order of these.
        targets = losses[::-1] if roundel.rank() == 1 else losses
        return [
            each.values for each in dmp.DistributedGradientTape(tape).gradient(targets, variables)
        ]

    for function in (differentiate, tf.function(differentiate, autograph=False)):
        kit.assert_close(function(), [[[1]], [[2]]])


@on_ranks
def test_a_layer_may_be_made_in_a_graph_that_an_eager_tape_records(tf, dmp):
    class Lazy(tf.keras.layers.Layer):
        def build(self, input_shape):
            self.tables = dmp.DistributedEmbedding([dmp.Embedding(50, 1)], row_slice_threshold=1)

        def call(self, ids):
            return self.tables([ids])[0]

    model = Lazy()
    with tf.GradientTape() as tape:
        outputs = tf.function(model, autograph=False)(tf.constant([0, 0, 49]))
    (table,) = model.tables.get_weights(all_ranks=True)
    assert len(np.unique(table)) == 50
    kit.assert_close([outputs], [table[[0, 0, 49]]])
    (gradient,) = dmp.DistributedGradientTape(tape).gradient(outputs, model.trainable_weights)
    assert float(tf.reduce_sum(gradient)) == [2, 0, 1][roundel.rank()]


@on_ranks
def test_slices_are_drawn_for_the_whole_table(tf, dmp):
    initializers = tf.keras.initializers
    kinds = [
        initializers.GlorotUniform(1),
        initializers.HeNormal(2),
        initializers.RandomNormal(1, 2, 3),
        initializers.TruncatedNormal(-1, 2, 4),
        initializers.Constant(np.arange(3000 * 8.0).reshape(3000, 8)),
        initializers.Ones(),
    ]
    layer = dmp.DistributedEmbedding(
        [dmp.Embedding(3000, 8, each) for each in kinds], row_slice_threshold=1
    )
    for table, kind in zip(layer.get_weights(), kinds, strict=False):
        expected = np.asarray(kind((3000, 8), "float32"))
        quantiles = [np.quantile(each, [0.01, 0.2, 0.5, 0.99]) for each in (table, expected)]
        np.testing.assert_allclose(*quantiles, atol=0.15 * expected.std())


@on_ranks
def test_constraints_and_mixed_precision_apply(tf, dmp):
    from tests.python.embedding.with_keras import descend

    constraint = tf.keras.constraints.NonNeg()
    table = dmp.Embedding(2, 3, "ones", embeddings_constraint=constraint, dtype="mixed_float16")
    layer = dmp.DistributedEmbedding([table])
    assert layer([tf.constant([0])])[0].dtype == tf.float16
    if hasattr(tf.keras, "ops"):  # Keras 2 constrains no variable that has sparse gradients.
        descend(layer, [[1, 1]])
        kit.assert_close(layer.get_weights(True), [[[1, 1, 1], [0, 0, 0]]])


@on_ranks
def test_a_saved_model_loads_only_on_its_own_rank(tf, dmp):
    keras = tf.keras
    lookup, keys = dmp.IntegerLookup(8), keras.Input((2,), dtype="int64")
    layer = dmp.DistributedEmbedding([dmp.Embedding(9, 2, combiner="sum")], row_slice_threshold=1)
    model = keras.Model(keys, layer([lookup(keys)])[0])
    model(tf.constant([[70, 50]], tf.int64))
    later = tf.constant([[50, 60]], tf.int64)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        checkpoint = tf.train.Checkpoint(lookup=lookup).save(f"{folder}/lookup")
        folders = roundel.allgather_object(folder)
        kit.assert_close([keras.models.load_model(f"{folder}/model.keras")(later)], [model(later)])
        with pytest.raises(ValueError, match="holds another shard of table 0"):
            keras.models.load_model(f"{folders[roundel.rank() - 1]}/model.keras")
        tf.train.Checkpoint(lookup=lookup).restore(checkpoint)
        assert lookup.get_vocabulary() == [-1, 70, 50]
        roundel.barrier()


@on_ranks
def test_the_plain_layer_pools_every_form_of_ids(tf, dmp):
    import distributed_embeddings
    from distributed_embeddings.python.layers.embedding import Embedding
    from distributed_embeddings.python.ops.embedding_lookup_ops import embedding_lookup

    from tests.python.embedding.with_keras import convert

    assert (
        distributed_embeddings.dist_model_parallel.DistributedEmbedding is dmp.DistributedEmbedding
    )
    ids, _ = kit.batch_of(kit.ANY_SHAPE, 0)
    for each, samples in zip(kit.ANY_SHAPE, ids, strict=True):
        rows, width, combiner = kit.TABLES[each.table]
        layer, given = Embedding(rows, width, combiner=combiner), convert(each, samples)
        outputs = [layer(given), embedding_lookup(layer.embeddings, given, combiner)]
        kit.assert_close(outputs, [kit.weights_on_rows(each, samples) @ layer.get_weights()[0]] * 2)


@on_ranks
def test_ragged_ids_without_a_combiner_give_ragged_outputs(tf, dmp):
    layer = dmp.DistributedEmbedding([dmp.Embedding(4, 1)], row_slice_threshold=1)
    layer.set_weights([np.arange(4)[:, None]])
    ids = tf.ragged.constant([[3, 0], [], [2] * (roundel.rank() + 1)])
    assert layer([ids])[0].to_list() == ids[..., None].to_list()


@on_ranks
def test_what_sharding_would_change_is_refused(tf, dmp):
    keras = tf.keras
    built = keras.layers.Embedding(4, 3)
    built(tf.constant([1]))
    for table, message in [
        (built, "pass it unbuilt"),
        (keras.layers.Embedding(4, 3, mask_zero=True), "sets mask_zero"),
        (dmp.Embedding(4, 3, dtype="float64"), "not float32"),
        (dmp.Embedding(4, 3, embeddings_constraint=keras.constraints.UnitNorm()), "is cut"),
        (keras.layers.Dense(3), "not a Dense"),
    ]:
        with pytest.raises(roundel.UsageError, match=message):
            dmp.DistributedEmbedding([table])
    with pytest.raises(roundel.UsageError, match="global_clipnorm"):
        dmp.DistributedOptimizer(keras.optimizers.SGD(global_clipnorm=1.0))
    layer = dmp.DistributedEmbedding([dmp.Embedding(4, 3)])
    with pytest.raises(ValueError, match="call it in the model"):
        tf.data.Dataset.range(3).map(dmp.IntegerLookup(3))

    def embed(ids):
        return layer([ids])

    with pytest.raises(NotImplementedError, match="IntegerLookup cannot be compiled"):
        tf.function(dmp.IntegerLookup(3), jit_compile=True, autograph=False)(tf.constant([1]))
    module = tf.Module()
    module.layer = layer
    module.embed = tf.function(embed, [tf.TensorSpec([None], tf.int64)], autograph=False)
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.raises(NotImplementedError, match="a SavedModel cannot hold"),
    ):
        tf.saved_model.save(module, folder)
    with pytest.raises(tf.errors.OpError, match="input 0 has the id 4"):
        tf.function(embed, autograph=False)(tf.constant([4 * (roundel.rank() == 2)]))


@on_ranks
def test_a_step_that_needs_a_whole_table_is_refused_for_slices(tf, dmp):
    def step(optimizer, tables):
        layer = dmp.DistributedEmbedding([dmp.Embedding(2, 4, "zeros") for _ in range(tables)])
        with tf.GradientTape() as tape:
            total = sum(map(tf.reduce_sum, layer([tf.constant([1])] * tables)))
        gradients = tape.gradient(total, layer.trainable_weights)
        pairs = zip(gradients, layer.trainable_weights, strict=True)
        dmp.DistributedOptimizer(optimizer).apply_gradients(pairs)
        return layer.get_weights(all_ranks=True)

    optimizers = tf.keras.optimizers
    for optimizer in (optimizers.SGD(clipnorm=1.0), optimizers.Adafactor()):
        with pytest.raises(roundel.UsageError, match="works on whole tables"):
            step(optimizer, tables=1)
    kit.assert_close(step(optimizers.SGD(1.0, clipnorm=1.0), 3), [[[0] * 4, [-0.5] * 4]] * 3)


@on_ranks
def test_what_would_mix_or_misweigh_shards_is_refused(tf, dmp):
    import roundel.tensorflow as hvd
    from roundel.tensorflow.keras.elastic import KerasState

    layer = dmp.DistributedEmbedding([dmp.Embedding(4, 3)])
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        total = tf.reduce_sum(layer([tf.constant([1])])[0])
    with pytest.raises(roundel.UsageError, match="average different ranks' embedding shards"):
        tape.gradient(total, layer.trainable_weights)
    with pytest.raises(roundel.UsageError, match="scale_local_gradients=False"):
        dmp.DistributedGradientTape(tf.GradientTape(), op=roundel.Sum)
    model = tf.keras.Model()
    model.tables, model.built = layer, True
    with pytest.raises(roundel.UsageError, match="cannot hold sharded"):
        KerasState(model, tf.keras.optimizers.SGD())
    with pytest.raises(roundel.UsageError, match="cannot hold sharded"):
        hvd.elastic.TensorFlowState(layer.weights)
    with pytest.raises(roundel.UsageError, match="overwrite each rank's embedding shards"):
        hvd.broadcast_variables(layer.weights, root_rank=0)


@on_ranks
def test_the_plain_callback_leaves_shards_of_equal_shape_alone(tf, dmp):
    from roundel.tensorflow.keras.callbacks import BroadcastGlobalVariablesCallback

    ids = tf.keras.Input((2,), dtype="int64")
    layer = dmp.DistributedEmbedding([dmp.Embedding(6, 2, combiner="sum")], row_slice_threshold=1)
    model = tf.keras.Model(ids, layer([ids])[0])
    model.compile(dmp.DistributedOptimizer(tf.keras.optimizers.SGD(0.1)), "mse")
    before = layer.get_weights(all_ranks=True)
    samples = np.ones((2, 2), np.int64), np.ones((2, 2))
    with pytest.raises(Exception, match="overwrite each rank's embedding shards"):
        model.fit(*samples, callbacks=[BroadcastGlobalVariablesCallback(0)], verbose=0)
    np.testing.assert_array_equal(layer.get_weights(all_ranks=True), before)


@on_ranks
def test_a_copy_of_the_layer_has_shards_too(tf, dmp):
    import copy

    import roundel.tensorflow as hvd

    layer = copy.deepcopy(dmp.DistributedEmbedding([dmp.Embedding(6, 2)], row_slice_threshold=1))
    with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
        total = tf.reduce_sum(layer([tf.constant([1])])[0])
    with pytest.raises(roundel.UsageError, match="average different ranks' embedding shards"):
        tape.gradient(total, layer.trainable_weights)
