"""Collectives under jit_compile=True. The checks run on three ranks."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd

# By version, so that a current TensorFlow on which registration fails is not skipped.
TOO_OLD = tf.__version__.startswith("2.15.")
needs_xla = pytest.mark.skipif(TOO_OLD, reason="its XLA has no FFI")


def compiled(function, **options):
    return tf.function(function, jit_compile=True, autograph=False, **options)


def total(x, name=None):
    return hvd.allreduce(x, op=hvd.Sum, name=name)


def value_and_gradient(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y, tape.gradient(y, x)


def test_it_compiles_or_says_why_not(job):
    def check():
        step = compiled(lambda x: total(x))
        assert hvd.xla_supported() != TOO_OLD
        if TOO_OLD:
            with pytest.raises(NotImplementedError, match=r"TensorFlow 2\.15.*jit_compile"):
                step(1.0)
        else:
            assert step(tf.constant(1.0)) == 3
            assert "roundel_allreduce" in step.experimental_get_compiler_ir(tf.constant(1.0))("hlo")

    job.run(check)


@needs_xla
@pytest.mark.parametrize("known_shapes", [True, False])
def test_values_and_gradients_equal_those_of_eager_mode(job, known_shapes):
    def check():
        rank = hvd.rank()
        collectives = [
            hvd.allreduce,
            lambda x: hvd.allreduce(tf.transpose(x), op=hvd.Max, prescale_factor=0.1),
            lambda x: hvd.allreduce(x, compression=hvd.Compression.bf16, name='a "b"\\ é'),
            lambda x: hvd.grouped_allreduce([x * 5, 1, x])[2],
            hvd.allgather,
            lambda x: hvd.broadcast(x, 1),
            hvd.alltoall,
            hvd.reducescatter,
            lambda x: hvd.reducescatter(x[:4], op=hvd.Sum, postscale_factor=2.0),
        ]

        def step(x):
            def weighted(collective, x):
                y = collective(x)
                return y * tf.cumsum(tf.ones_like(y)) * (rank + 1)

            return [value_and_gradient(functools.partial(weighted, f), x) for f in collectives]

        signature = None if known_shapes else [tf.TensorSpec([None, None])]
        x = tf.constant(np.random.default_rng(rank).random((6, 2), np.float32))
        results = compiled(step, input_signature=signature)(x)
        for actual, expected in zip(*map(tf.nest.flatten, (results, step(x))), strict=True):
            assert actual.shape == expected.shape
            assert_allclose(actual, expected, rtol=1e-5)

    job.run(check)


@needs_xla
def test_types_variables_queries_and_process_sets(job):
    def check():
        rank, pair = hvd.rank(), hvd.add_process_set([0, 2])
        names = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
        names += ["float16", "bfloat16", "float32", "float64"]
        inputs = [tf.cast([rank, 1], name) for name in names]
        flag, kept = tf.Variable(rank == 1), tf.Variable(2.0)

        def step(inputs):
            hvd.broadcast_variables([flag], 1)
            gathered = hvd.allgather([rank], process_set=pair) if rank != 1 else [0, 2]
            queries = [hvd.size_op(), hvd.rank_op(), hvd.size_op(pair.process_set_id)]
            return hvd.grouped_allreduce([*inputs, kept], op=hvd.Sum), gathered, queries

        (*sums, doubled), gathered, queries = compiled(step)(inputs)
        for name, result, operand in zip(names, sums, inputs, strict=True):
            assert result.dtype == name
            assert_array_equal(tf.cast([result, operand], tf.int32), [[3, 3], [rank, 1]])
        assert_array_equal([doubled, kept, flag], [6, 2, True])
        assert_array_equal(gathered, [0, 2])
        assert_array_equal(queries, [3, rank, 2])
        hvd.remove_process_set(pair)

    job.run(check)


@needs_xla
@pytest.mark.parametrize("tape_is_compiled", [True, False])
def test_eight_independent_collectives_never_cross(job, tape_is_compiled):
    def check():
        def slowly(x, rounds):
            """Returns x after work that differs between the ranks, as their schedules then do."""
            noise = tf.tanh(tf.fill([32, 32], x))
            for _ in range(rounds):
                noise = tf.tanh(noise @ noise)
            return x + tf.cast(noise[0, 0] > 2, x.dtype)

        def forward(xs):
            delays = np.random.default_rng(hvd.rank()).permutation(8)
            return [total(slowly(x, delays[i])) * (i + 1.0) for i, x in enumerate(xs)]

        if tape_is_compiled:
            step = compiled(functools.partial(value_and_gradient, forward))
        else:
            step = functools.partial(value_and_gradient, compiled(forward))
        factors = np.arange(1, 9)
        for start in range(200):
            sums, gradients = step([tf.constant(float(start + i)) for i in range(8)])
            assert_array_equal(sums, 3 * np.arange(start, start + 8) * factors)
            assert_array_equal(gradients, 3 * factors)

    job.run(check)


@needs_xla
def test_the_chain_runs_through_calls_conditionals_and_loops(job):
    """Rank 0 is eager, so the others are right only if they keep exactly the program's order."""

    def check():
        def forward(x):
            def body(i, x):
                return i + 1, tf.cond(i % 2 == 0, lambda: total(x), lambda: x + 1)

            total(5.0)  # Unused, and yet it must run.
            first = total(x[0] * 2)
            looped = tf.while_loop(lambda i, _: i < 5, body, (0, x[1]), maximum_iterations=5)[1]
            nested = tf.function(lambda x: total(x), autograph=False)(x[2] * 7)
            return tf.stack([first, looped, nested, total(x[3])])

        expected = [6, ((1 * 3 + 1) * 3 + 1) * 3, 21, 3]
        step = compiled(forward) if hvd.rank() else forward
        for _ in range(50):
            assert_array_equal(step(tf.ones([4])), expected)
        step = compiled(lambda x: value_and_gradient(lambda x: forward(x) * [1, 2, 3, 4], x)[1])
        for _ in range(50):
            assert_array_equal(step(tf.ones([4])), [6, 2 * 27, 3 * 21, 4 * 3])

    job.run(check)


@needs_xla
def test_compiled_and_uncompiled_calls_keep_program_order(job):
    def check():
        def program(reduce, x):
            return [total(x, "n"), reduce(x * 2, "n"), total(x * 3, "n"), reduce(x * 4, "n")]

        if hvd.rank() == 0:
            step = functools.partial(program, total)
        else:
            step = tf.function(functools.partial(program, compiled(total)), autograph=False)
        for _ in range(50):
            assert_array_equal(step(tf.constant(1.0)), [3, 6, 9, 12])

    job.run(check)


@needs_xla
def test_faults_are_named_and_leave_the_job_usable(job):
    def check():
        uneven = tf.ones([hvd.rank() + 1])
        faults = [
            (tf.errors.FailedPreconditionError, "shape", total),
            (tf.errors.FailedPreconditionError, "rows", hvd.allgather),
            (tf.errors.InvalidArgumentError, "root", lambda x: hvd.broadcast(x, 3)),
            (NotImplementedError, "splits", lambda x: hvd.alltoall(x, [1, 0, 0])),
            (NotImplementedError, "join", lambda _: hvd.join()),
            (TypeError, "complex64", lambda x: total(tf.complex(x, x))),
        ]
        for error, cause, fault in faults:
            with pytest.raises(error, match=cause):
                compiled(fault)(uneven)
            assert total(1) == 3
        with pytest.raises(ValueError, match="axes"):
            compiled(total).get_concrete_function(tf.TensorSpec(None))

    job.run(check)
