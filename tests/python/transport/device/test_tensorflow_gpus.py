"""TensorFlow on a GPU. On the double, which has none of its kernels, only XLA's calls get there."""

import numpy as np
import pytest

import roundel
from tests.python.transport.device import carriers, routes
from tests.python.transport.device.references import check_keras_fit


def on_routes(*modes):
    """Makes a test that calls `body(tf, hvd, mode)` on every rank, in each of the modes."""

    def decorate(body):
        def on_rank(route, mode):
            import tensorflow as tf

            if route in carriers.ON_THE_DOUBLE:
                carriers.run_xla_on_the_double()
            elif route != "cpu":
                if not (gpus := tf.config.list_physical_devices("GPU")):
                    return False
                tf.config.set_visible_devices(gpus[roundel.local_rank() % len(gpus)], "GPU")
            import roundel.tensorflow as hvd

            with carriers.carried_by(route):
                body(tf, hvd, mode)
            return True

        @routes.applies_to("cpu", *routes.DIRECT, framework="tensorflow")
        def test(setup, job):
            for mode in ["compiled"] if setup.route in carriers.ON_THE_DOUBLE else modes:
                if not all(job.run(on_rank, setup.route, mode)):
                    pytest.skip("TensorFlow sees no GPU; it needs its extra and-cuda")

        return test

    return decorate


def in_mode(tf, mode, function):
    return function if mode == "eager" else tf.function(function, jit_compile=mode == "compiled")


@on_routes("eager", "graph", "compiled")
def test_tensorflows_collectives(tf, hvd, mode):
    rank, size = hvd.rank(), hvd.size()

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = hvd.broadcast(x, size - 1) * tf.stop_gradient(x)
        mean = hvd.allreduce(x, compression=hvd.Compression.fp16)
        return [
            mean,
            hvd.allgather(x),
            hvd.alltoall(x),
            hvd.reducescatter(x),
            tape.gradient(loss, x),
        ]

    rows = np.arange(size * size, dtype=np.float32).reshape(size, size)
    mean = rows.mean(0)
    expected = [mean, rows.ravel(), rows[:, rank], mean[rank, None], mean * (rank == size - 1)]
    results = in_mode(tf, mode, step)(tf.constant(rows[rank]))
    assert [each.numpy().tolist() for each in results] == [each.tolist() for each in expected]


@on_routes("graph", "compiled")
def test_keras_on_tensorflow(tf, hvd, mode):
    check_keras_fit(jit_compile=mode == "compiled")


@on_routes("graph", "compiled")
def test_tensorflows_sharded_embeddings(tf, hvd, mode):
    from roundel.tensorflow import embedding

    # One table is replicated, one is placed whole or by columns, and one is cut by rows.
    sizes = [3, 20, 200]
    random = np.random.default_rng(0)
    tables = [random.normal(size=(rows, 8)).astype("float32") for rows in sizes]
    ids = [random.integers(rows, size=(hvd.size(), 4, 2)) for rows in sizes]
    layer = embedding.DistributedEmbedding(
        [embedding.Embedding(rows, 8, combiner="sum") for rows in sizes],
        data_parallel_threshold=24,
        row_slice_threshold=1600,
    )
    layer.set_weights(tables)

    def step(own):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(sum(layer(own))))
        gradients = embedding.DistributedGradientTape(tape).gradient(loss, layer.weights)
        for weight, gradient in zip(layer.weights, gradients, strict=True):
            weight.assign_sub(tf.convert_to_tensor(gradient))

    in_mode(tf, mode, step)([tf.constant(each[hvd.rank()]) for each in ids])
    outputs = sum(table[rows].sum(2) for table, rows in zip(tables, ids, strict=True))
    slopes = (1 - np.tanh(outputs) ** 2) / outputs.size
    for ours, table, rows in zip(layer.get_weights(all_ranks=True), tables, ids, strict=True):
        np.subtract.at(table, rows, slopes[:, :, None])
        np.testing.assert_allclose(ours, table, rtol=1e-5, atol=1e-6)
