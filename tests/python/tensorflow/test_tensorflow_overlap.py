"""Between hosts, a graph's gradients travel during its backward pass, also with one thread."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd
from overlap import LAYERS, UNITS, expecting_overlap, job_across_hosts
from tests.python.tensorflow.test_tensorflow_tape import build_model, needs_xla, train


@pytest.fixture(scope="module")
def job(cluster):
    env = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_NUM_INTEROP_THREADS": "1"}
    with job_across_hosts(cluster, {"a": 1, "b": 1}, env, "tensorflow") as started:
        yield started


class Probe(keras.layers.Layer):
    """Calls `action` in the backward pass, on TensorFlow's only thread."""

    def call(self, inputs):
        @tf.custom_gradient
        def identity(values):
            def act(gradient):
                self.action()
                return gradient

            return values, lambda g: tf.reshape(tf.numpy_function(act, [g], g.dtype), tf.shape(g))

        return identity(inputs)


@pytest.mark.parametrize("loop", ["tape", "fit"])
def test_buckets_are_reduced_before_the_pass_ends(job, loop):
    def body():
        import roundel.keras

        probe = Probe()
        probe.action = lambda: None
        first, *others = (keras.layers.Dense(UNITS, "tanh") for _ in range(LAYERS))
        model = keras.Sequential([keras.Input((UNITS,)), first, probe, *others])
        inputs = np.ones((64, UNITS), np.float32)
        model.compile(roundel.keras.DistributedOptimizer(keras.optimizers.SGD()), "mse")

        @tf.function
        def with_tape():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(inputs))
            return hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)

        step = with_tape if loop == "tape" else lambda: model.train_on_batch(inputs, inputs)
        step()
        with expecting_overlap(LAYERS - 1) as probe.action:
            step()

    job.run(body)


@pytest.mark.parametrize(
    ("modes", "options", "tolerance"),
    [
        (("graph", "graph"), {}, 1e-6),
        (("graph", "eager"), {"gradient_predivide_factor": 4.0}, 1e-6),
        (("graph", "graph"), {"groups": 3, "sparse_as_dense": True}, 1e-6),
        (("graph", "graph"), {"compression": hvd.Compression.fp16}, 2e-3),
        pytest.param(("xla", "graph"), {"sparse_as_dense": True}, 1e-6, marks=needs_xla),
    ],
    ids=str,
)
def test_two_hosts_train_like_one_process(job, modes, options, tolerance):
    def body():
        def wrap(tape):
            return hvd.DistributedGradientTape(tape, **options)

        return train(build_model(0), slice(hvd.rank(), None, 2), wrap, modes[hvd.rank()])

    first, second = job.run(body)
    # XLA rounds the update in its own way.
    assert_allclose(first, second, rtol=0, atol=1e-6 if "xla" in modes else 0)
    expected = train(build_model(0), slice(None), lambda tape: tape, "eager")
    assert_allclose(first, expected, atol=tolerance)


def gradients_of(variables, used):
    with tf.GradientTape() as tape:
        loss = sum(variables[index] * (hvd.rank() + 1.0) for index in used)
    return hvd.DistributedGradientTape(tape).gradient(loss, variables)


def test_ranks_that_differ_get_an_error_in_a_graph_and_zeros_eagerly(job):
    def body():
        variables = [tf.Variable(1.0) for _ in range(4)]
        used = [[0, 1, 3], [3, 2, 0]][hvd.rank()]
        with pytest.raises(tf.errors.FailedPreconditionError, match="unconnected_gradients"):
            tf.function(gradients_of)(variables, used)
        assert gradients_of(variables, used) == [1.5, 0.5, 1, 1.5]
        order = [[0, 1, 3], [3, 1, 0]][hvd.rank()]
        assert tf.function(gradients_of)(variables, order) == [1.5, 1.5, None, 1.5]
        with pytest.raises(tf.errors.FailedPreconditionError):
            gradients_of(variables[: 3 + hvd.rank()], [0, 1])

    job.run(body)


def test_a_rank_that_has_joined_counts_as_zeros(job):
    def body():
        variables = [tf.Variable(1.0) for _ in range(3)]
        if hvd.rank() == 1:
            assert tf.function(gradients_of)(variables, [0, 1, 2]) == [1, 1, 1]
        hvd.join()

    job.run(body)


def test_two_optimizers_share_one_backward_pass(job):
    """Both use the same buckets in turn, so the second cannot hold back the pass."""

    def body():
        import roundel.keras

        weights = [
            keras.Variable(1.0) if hasattr(keras, "ops") else tf.Variable(1.0) for _ in "abcd"
        ]
        optimizers = [roundel.keras.DistributedOptimizer(keras.optimizers.SGD(1.0)) for _ in "ab"]

        @tf.function(autograph=False)
        def step():
            with tf.GradientTape() as tape:
                loss = tf.constant(hvd.rank() + 1.0)
                for weight in weights:
                    loss *= weight
            pairs = list(zip(tape.gradient(loss, weights), weights, strict=True))
            optimizers[0].apply_gradients(pairs[:2])
            optimizers[1].apply_gradients(pairs[2:])

        step()
        assert [weight.numpy() for weight in weights] == [-0.5] * 4

    job.run(body)


@pytest.mark.parametrize("outer_tape", ["in the graph", "eager"])
def test_reduced_gradients_can_be_differentiated(job, outer_tape):
    def body():
        variables = [tf.Variable(1.0), tf.Variable(2.0)]

        def first_order():
            with tf.GradientTape() as tape:
                loss = sum(each**3 for each in variables) * (hvd.rank() + 1.0)
            return hvd.DistributedGradientTape(tape).gradient(loss, variables)

        def second_order(inner):
            with tf.GradientTape() as tape:
                total = sum(inner())
            return tape.gradient(total, variables)

        if outer_tape == "eager":
            return np.array(second_order(tf.function(first_order)))
        return np.array(tf.function(second_order)(first_order))

    assert_allclose(job.run(body), [[6, 12], [12, 24]])
