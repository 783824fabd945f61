"""The Keras layer under `jit_compile=True`, and by the ops that serve a GPU."""

import functools
import tempfile
from unittest import mock

import numpy as np
import pytest

import roundel
from tests.python.embedding import kit

DENSE = [each for each in kit.ANY_SHAPE if not isinstance(each.form, str)]


def on_ranks(body):
    def on_rank(*arguments):
        import tensorflow as tf

        from roundel.tensorflow import xla_supported
        from tests.python.embedding import with_keras

        return xla_supported() and (body(tf, with_keras, *arguments) or True)

    def test(keras_job):
        if not all(keras_job.run(on_rank)):
            pytest.skip("this TensorFlow's XLA cannot compile collectives")

    return test


def compiler(tf):
    return functools.partial(tf.function, jit_compile=True, autograph=False)


@on_ranks
def test_a_compiled_step_trains_like_the_unsharded_model(tf, framework):
    kit.check_training(framework, kit.SLICINGS["mixed"], inputs=DENSE, wrap=compiler(tf))
    per_sample = [each for each in DENSE if each in kit.PER_SAMPLE]
    kit.check_training(
        framework, kit.SLICINGS["owners_columns"], inputs=per_sample, wrap=compiler(tf)
    )


@on_ranks
def test_a_graph_of_the_ops_for_a_gpu_does_too(tf, framework):
    with framework.as_on_a_gpu():
        wrap = functools.partial(tf.function, autograph=False, reduce_retracing=True)
        kit.check_training(framework, kit.SLICINGS["mixed"], samples=2, wrap=wrap)


@on_ranks
def test_fit_is_compiled_only_when_told_and_adam_gets_each_row_once(tf, framework):
    keras, dmp = tf.keras, framework.dmp
    generator = np.random.default_rng(roundel.rank())
    ids, targets = generator.integers(5, size=(2, 5, 3)), generator.normal(size=(5, 1))

    def fit(jit_compile):
        keras.utils.set_random_seed(0)
        tables = [dmp.Embedding(rows, 4, combiner="mean") for rows in (6, 5)]
        layer = dmp.DistributedEmbedding(tables, row_slice_threshold=24)
        inputs = [keras.Input((3,), dtype="int64") for _ in tables]
        output = keras.layers.Dense(1)(keras.layers.Concatenate()(layer(inputs)))
        model = keras.Model(inputs, output)
        optimizer = dmp.DistributedOptimizer(keras.optimizers.Adam(0.1))
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        with mock.patch.object(tf.config, "list_physical_devices", return_value=[gpu]):
            model.compile(optimizer, "mse", jit_compile=jit_compile)
        assert model.jit_compile == (jit_compile is True)
        # The last batch is smaller, so its size is unknown while the step is traced.
        model.fit(list(ids), targets, batch_size=3, epochs=2, verbose=0, shuffle=False)
        assert layer._tables.loads.updates == 4
        return layer.get_weights(all_ranks=True)

    kit.assert_close(fit(True), fit("auto"))


@on_ranks
def test_a_compiled_call_makes_the_checks_of_any_other(tf, framework):
    layer = framework.dmp.DistributedEmbedding([framework.table(4, 3)])
    embed = compiler(tf)(lambda ids: layer([ids])[0])
    is_last = roundel.rank() == 2
    with pytest.raises(tf.errors.OpError, match="input 0 has the id 4"):
        embed(tf.constant([4 * is_last]))
    with pytest.raises(tf.errors.OpError, match=r"one shape.*and 2 for 2 on rank 2"):
        embed(tf.constant([1] * (1 + is_last)))
    before = embed(tf.constant([1])).numpy()

    checkpoint = tf.train.Checkpoint(layer=layer)
    with tempfile.TemporaryDirectory() as folder:
        saved = checkpoint.write(f"{folder}/own")
        layer.set_weights([np.ones((4, 3))])
        if roundel.rank() == 0:
            checkpoint.read(saved)
        with pytest.raises(tf.errors.OpError, match=r"rank 0 has loaded .* but rank 1 has not"):
            embed(tf.constant([1]))
        checkpoint.read(saved)
    np.testing.assert_array_equal(embed(tf.constant([1])), before)


@on_ranks
def test_sparse_ids_in_any_order_are_pooled(tf, framework):
    table = np.arange(12, dtype=np.float32).reshape(6, 2)
    sharded = framework.dmp.DistributedEmbedding([framework.dmp.Embedding(6, 2, combiner="sum")])
    sharded.set_weights([table])
    own = roundel.rank()
    ids = tf.SparseTensor([[2, 1], [0, 0], [2, 0]], tf.constant([5, own, 3], tf.int64), [4, 2])
    expected = [table[own], [0, 0], table[3] + table[5], [0, 0]]
    for embed in (
        lambda ids: sharded([ids])[0],
        lambda ids: framework.dmp.embedding_lookup(tf.constant(table), ids, "sum"),
    ):
        np.testing.assert_array_equal(compiler(tf)(embed)(ids), expected)


@on_ranks
def test_a_table_on_one_rank_refuses_ids_that_xla_or_a_gpu_would_let_pass(tf, framework):
    table = tf.Variable(np.eye(3, dtype=np.float32))
    embed = functools.partial(framework.dmp.embedding_lookup, table)
    with mock.patch("roundel.tensorflow._devices._accelerators", return_value=[mock.Mock()]):
        for_a_gpu = tf.function(embed).get_concrete_function(tf.TensorSpec([2], tf.int32))
    for each in (compiler(tf)(embed), for_a_gpu):
        for ids in ([-1, 2], [0, 3]):
            with pytest.raises(tf.errors.OpError, match=f"0 to 2, .* from.*{ids[0]}.*to.*{ids[1]}"):
                each(tf.constant(ids))
        np.testing.assert_array_equal(each(tf.constant([2, 0])), [[0, 0, 1], [1, 0, 0]])
