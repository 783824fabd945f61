"""How ops in graphs find their counterparts. The checks run on three ranks."""

import time
from unittest import mock

import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import roundel.tensorflow as hvd
from roundel.tensorflow import _library


def total(x, name=None):
    return hvd.allreduce(x, op=hvd.Sum, name=name)


def slowly(x, rounds):
    """Returns x after work whose length differs between ranks, to shake up the schedule."""
    noise = tf.random.uniform([64, 64])
    for _ in range(rounds):
        noise = tf.tanh(noise @ noise)
    return x + tf.cast(noise[0, 0] > 2, x.dtype)


def test_names_pair_up_in_any_order(job):
    def check():
        order = list(range(8))[:: 1 if hvd.rank() else -1]

        @tf.function
        def step(x):
            return {i: total(x + i, name=f"term {i}") for i in order}

        for x in range(100):
            sums = step(tf.constant(x))
            assert [int(sums[i]) for i in range(8)] == [3 * (x + i) for i in range(8)]

    job.run(check)


@pytest.mark.parametrize("name", [None, "reused"])
@pytest.mark.parametrize("async_kernels", [True, False])
def test_calls_of_one_function_keep_program_order(job, name, async_kernels):
    def check():
        scale = tf.Variable(1.0)  # Reading a variable takes a call out of TensorFlow's own order.
        inner = tf.function(lambda x: total(x * scale, name))
        delays = [0, 2, 4][hvd.rank() :] + [0, 2, 4][: hvd.rank()]
        outer = tf.function(
            lambda: [inner(slowly(tf.constant(float(i)), delays[i])) for i in range(3)]
        )
        assert _library.has_async_kernels
        with mock.patch.object(_library, "has_async_kernels", async_kernels):
            for _ in range(30):
                assert_array_equal(outer(), [0, 3, 6])

    job.run(check)


def test_ranks_may_differ_in_what_they_traced(job):
    def check():
        def step(x):
            return total(x * 2), total(x, name="named")

        if hvd.rank() == 0:
            tf.function(lambda x: step(step(x)[0])).get_concrete_function(tf.zeros([7]))
        any_length = tf.function(step, input_signature=[tf.TensorSpec([None])])
        call = [tf.function(step), any_length, step][hvd.rank()]
        for length in (1, 3, 2):
            assert_array_equal(call(tf.ones([length])), [[6] * length, [3] * length])

    job.run(check)


def test_a_name_may_first_appear_in_a_later_trace(job):
    def check():
        step = tf.function(total)
        assert [step(tf.constant(1), name) for name in ("first trace", "second trace")] == [3, 3]

    job.run(check)


def test_a_late_peer_completes_a_waiting_op(job):
    def check():
        step = tf.function(lambda x: hvd.alltoall(hvd.allgather(total(x)), [1, 1, 1]))
        for late in range(3):
            time.sleep(0.05 * (hvd.rank() == late))
            assert_array_equal(step(tf.ones([1])), [[3, 3, 3], [1, 1, 1]])

    job.run(check)


def test_unused_and_identical_ops_still_run(job):
    def check():
        @tf.function
        def discard():
            total(1.0)
            total(1.0)

        for _ in range(3):
            if hvd.rank() == 0:
                discard()
            else:
                assert [total(2.0), total(3.0)] == [5, 7]

    job.run(check)


def test_cond_and_while_with_gradients(job):
    def check():
        def power(x, steps):
            def body(i, x):
                return i + 1, tf.cond(i % 2 == 0, lambda: total(x), lambda: x + 1)

            return tf.while_loop(lambda i, _: i < steps, body, (0, x))[1]

        def with_gradient(function, x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x, tf.constant(5))
            return y, tape.gradient(y, x)

        expected = [((1 * 3 + 1) * 3 + 1) * 3, 27]
        assert_array_equal(tf.function(with_gradient)(power, tf.constant(1.0)), expected)
        assert_array_equal(with_gradient(tf.function(power), tf.constant(1.0)), expected)

    job.run(check)


def test_gradients_of_named_ops_pair_up_in_any_order(job):
    def check():
        names = ["a", "b"][:: 1 if hvd.rank() else -1]

        def loss(xs):
            sums = {name: total(xs[name], name) for name in names}
            return sums["a"] + 10 * sums["b"]

        def gradients(function):
            xs = {name: tf.constant(1.0) for name in "ab"}
            with tf.GradientTape() as tape:
                tape.watch(xs)
                y = function(xs)
            return tape.gradient(y, xs)

        assert tf.function(gradients)(loss) == {"a": 3, "b": 30}
        assert gradients(tf.function(loss)) == {"a": 3, "b": 30}

    job.run(check)


@pytest.mark.parametrize("graph", [False, True])
def test_gradients_of_independent_unnamed_ops_do_not_cross(job, graph):
    def check():
        def gradients():
            xs = [tf.constant(1.0) for _ in range(9)]
            with tf.GradientTape() as tape:
                tape.watch(xs)
                # The ranks' tensors get different ids, by which a tape orders its targets.
                ys = [total(slowly(x, (i + hvd.rank()) % 3)) * i for i, x in enumerate(xs)]
            return tape.gradient(ys[:4] + ys[5:], xs)

        step = tf.function(gradients, autograph=False) if graph else gradients
        for _ in range(5):
            assert step() == [0, 3, 6, 9, None, 15, 18, 21, 24]

    job.run(check)


def in_a_branch(x, body=total):
    return tf.cond(x > 0, lambda: body(x), lambda: x)


def in_a_loop(x):
    return tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, total(y)), (0, x))[1]


@pytest.mark.parametrize("graph", [False, True])
def test_gradients_of_ops_in_nested_functions_do_not_cross(job, graph):
    def check(nested, persistent=False):
        def gradients():
            xs = [tf.constant(1.0) for _ in range(9)]
            with tf.GradientTape(persistent) as tape:
                tape.watch(xs)
                ys = [nested(slowly(x, (i + hvd.rank()) % 3)) * i for i, x in enumerate(xs)]
            return tape.gradient(ys[:4] + ys[5:], xs, [None] * 7 + [tf.constant(2.0)])

        step = tf.function(gradients, autograph=False) if graph else gradients
        for _ in range(5):
            assert step() == [0, 3, 6, 9, None, 15, 18, 21, 48]

    def check_all():
        for body in (total, in_a_branch, in_a_loop, lambda x: total(x, "named")):
            check(tf.function(body, autograph=False))
        check(tf.function(total, autograph=False), persistent=True)
        check(in_a_branch)
        check(in_a_loop)
        check(lambda x: in_a_branch(x, lambda y: in_a_branch(y, in_a_loop)))

    job.run(check_all)


def test_name_scopes(job):
    def check():
        @tf.function
        def step():
            sums = {}
            for scope, value in [("left", 1), ("right", 2)][:: 1 if hvd.rank() else -1]:
                with tf.name_scope(scope):
                    sums[scope] = total(value, "x")
            with tf.name_scope(f"rank{hvd.rank()}"):
                sums["any"] = hvd.allreduce(5, op=hvd.Sum, name="x", ignore_name_scope=True)
            return sums

        assert step() == {"left": 3, "right": 6, "any": 15}

    job.run(check)


def test_tf1_graph_and_session(job):
    def check():
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variable = tf.compat.v1.get_variable("v", initializer=float(hvd.rank()))
            first, second = total(variable), total(variable * 2)
            session.run(variable.initializer)
            session.run(hvd.broadcast_global_variables(2))
            assert session.run([first, second]) == [6, 12]
            assert session.run(second) == 12

    job.run(check)


def test_saved_model(job, tmp_path):
    def check():
        module = tf.Module()
        module.sum = tf.function(lambda x: total(x), input_signature=[tf.TensorSpec([])])
        assert module.sum(1.0) == 3
        path = str(tmp_path / str(hvd.rank()))
        tf.saved_model.save(module, path)
        assert tf.saved_model.load(path).sum(2.0) == 6

    job.run(check)
