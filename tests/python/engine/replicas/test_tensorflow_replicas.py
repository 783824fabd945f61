"""The tape, wrapped anew at every step, in each way that TensorFlow runs a step."""

import numpy as np
import pytest

import roundel
from harness import Job
from tests.python.engine.replicas.loops import expect_drift, on_ranks, switch_off, train

in_every_mode = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])


@pytest.fixture(scope="module")
def job():
    with Job(
        2, env={"TF_CPP_MIN_LOG_LEVEL": "3", "TF_NUM_INTEROP_THREADS": "1"}, framework="tensorflow"
    ) as ranks:
        yield ranks


class Model:
    def __init__(self, mode, seed=0, rate=0.05, dtype="float32"):
        import tensorflow as tf

        import roundel.tensorflow as hvd

        random = np.random.default_rng(seed)
        self.table = tf.Variable(tf.cast(random.normal(size=(5000, 4)), dtype), name="table")
        self.kernel = tf.Variable(tf.cast(random.normal(size=(4, 2)), dtype), name="kernel")
        self.local = tf.Variable(tf.cast(hvd.rank(), dtype), name="local")
        self.statistic = tf.Variable(float(hvd.rank()), trainable=False)

        def step(ids, noise):
            with tf.GradientTape() as tape:
                tape.watch(noise)
                outputs = (tf.gather(self.table, ids) + noise) @ self.kernel + self.local
                loss = tf.reduce_mean(tf.square(outputs - 1))
            tape = hvd.DistributedGradientTape(tape)
            tape.register_local_source(self.local)
            sources = [self.table, self.kernel, self.local, self.statistic, noise]
            table, kernel, local, _, _ = tape.gradient(loss, sources)
            if isinstance(table, tf.IndexedSlices):
                self.table.scatter_sub(tf.IndexedSlices(rate * table.values, table.indices))
            else:
                self.table.assign_sub(rate * table)
            self.kernel.assign_sub(rate * kernel)
            self.local.assign_sub(rate * local)

        if mode == "xla" and not hvd.xla_supported():
            mode = "graph"
        self.function = step if mode == "eager" else tf.function(step, jit_compile=mode == "xla")

    def step(self, index):
        import tensorflow as tf

        noise = tf.cast(tf.fill([2, 4], roundel.rank() / 8), self.kernel.dtype)
        self.function(tf.constant([index % 7, roundel.rank()]), noise)


@in_every_mode
@on_ranks
def test_a_forgotten_broadcast(mode):
    expect_drift(Model(mode, seed=roundel.rank()).step, "on rank 1", "2 of 2")


@in_every_mode
@on_ranks
def test_a_learning_rate_of_its_own(mode):
    expect_drift(Model(mode, rate=0.05 + 0.001 * roundel.rank()).step)


@in_every_mode
@on_ranks
def test_a_late_broadcast_and_what_is_not_replicated_are_spared_but_one_row_is_not(mode):
    import roundel.tensorflow as hvd

    model = Model(mode, seed=hvd.rank())

    def step(index):
        model.step(index)
        if index == 0:
            hvd.broadcast_variables([model.table, model.kernel], 0)
        if index == 40:
            model.table.scatter_nd_add([[4000]], [[0.01 * hvd.rank()] * 4])

    expect_drift(step, "'table' on rank 1", "elements 15360 to 16383", "1 of 2", since=40)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@on_ranks
def test_other_types(dtype):
    model = Model("graph", dtype=dtype)
    train(model.step, 20)
    model.kernel.assign(model.kernel * (1 + roundel.rank()))
    expect_drift(model.step, "'kernel'")


@on_ranks
def test_ranks_may_run_a_step_in_different_ways():
    expect_drift(Model(["eager", "graph"][roundel.rank()], seed=roundel.rank()).step)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@on_ranks
def test_a_gpus_sketches_are_those_of_the_host(mode):
    from unittest import mock

    from roundel.tensorflow import _replica_watch

    with mock.patch.object(_replica_watch, "_SKETCHING_DEVICES", ["CPU"] * roundel.rank()):
        model = Model(mode)
        train(model.step, 25)
        model.table.scatter_nd_add([[4999]], [[0.01 * roundel.rank()] * 4])
        expect_drift(model.step, "'table' on rank 1", "elements 19456 to 19999")


@in_every_mode
@on_ranks
def test_a_rank_that_joined_gets_the_steps_that_it_missed(mode):
    import roundel.tensorflow as hvd

    model = Model(mode)
    train(model.step, 2 + 3 * hvd.rank())
    before = [each.numpy() for each in (model.table, model.kernel, model.local)]
    hvd.join()
    behind, ahead = roundel.allgather_object(before)
    assert not np.array_equal(behind[1], ahead[1])
    np.testing.assert_array_equal(model.table, ahead[0])
    np.testing.assert_array_equal(model.kernel, ahead[1])
    assert model.local.numpy() == before[2]


@on_ranks
def test_a_graph_works_on_after_a_join_and_a_restart():
    import roundel.tensorflow as hvd

    model = Model("graph")
    for epoch in range(2):
        train(model.step, 3 if hvd.rank() == epoch else 25)
        hvd.broadcast_variables([model.table, model.kernel], int(hvd.join()))
    hvd.shutdown()
    hvd.init()
    train(model.step, 20 + hvd.rank())
    roundel.join()
    expect_drift(model.step, "after join()")


@in_every_mode
@on_ranks
def test_the_switch(mode):
    switch_off()
    train(Model(mode, seed=roundel.rank()).step, 25)
