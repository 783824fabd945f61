"""Collectives of one shape and name that crossed would give wrong numbers, not an error."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import roundel
import roundel.jax as hvd
from harness import launch, python_with


def after_work(x, rounds):
    """Returns x, after work that differs by rank and makes JAX dispatch asynchronously."""
    square = jnp.tanh(jnp.ones((48, 48)) * x.ravel()[0])
    for _ in range(rounds):
        square = jnp.tanh(square @ square)
    return x + jnp.floor(abs(square[0, 0]) / 4)


def total(x):
    return hvd.allreduce(x, op=hvd.Sum)


def test_eight_independent_collectives_forward_and_backward(job):
    def check():
        rank = hvd.rank()

        def loss(xs):
            sums = [total(after_work(x, (i * (rank + 1)) % 5)) for i, x in enumerate(xs)]
            return sum((i + 1) * each.sum() for i, each in enumerate(sums)), sums

        step = jax.jit(jax.grad(loss, has_aux=True))
        runs = [step([np.full(2, 8.0 * run + i + rank) for i in range(8)]) for run in range(200)]
        for run, (gradients, sums) in enumerate(runs):
            assert_array_equal(sums, [[3 * (8 * run + i) + 3] * 2 for i in range(8)])
            assert_array_equal(gradients, [[3 * (i + 1)] * 2 for i in range(8)])

    job.run(check)


def test_compiled_eager_and_numpy_collectives_mix(job):
    def check():
        rank = hvd.rank()
        slow = jax.jit(lambda x: total(after_work(x, 20 * (rank == 0))))
        quick = jax.jit(lambda x: total(after_work(x, 2 * (rank == 1))))
        unused = jax.jit(lambda x: (total(after_work(x, rank)), None)[1])
        numpy = lambda x: roundel.allreduce(x, op=hvd.Sum)  # noqa: E731
        either = quick if rank == 2 else total
        calls = [slow, quick, numpy, unused, slow, total, slow, numpy, either] * 30
        results = [call(np.full(2, index, np.float32)) for index, call in enumerate(calls)]
        for index, (call, result) in enumerate(zip(calls, results, strict=True)):
            assert call is unused or list(result) == [3 * index] * 2

    job.run(check)


def test_join_waits_for_dispatched_steps(job):
    def check():
        step = jax.jit(lambda x: total(after_work(x, 20)))
        sums = [step(1.0) for _ in range(2 * hvd.rank() + 2)]
        assert hvd.join() == 2
        return [float(each) for each in sums]

    assert job.run(check) == [[3, 3], [3, 3, 2, 2], [3, 3, 2, 2, 1, 1]]


def test_barrier_waits(job, tmp_path):
    def check():
        for name, barrier in (("eager", hvd.barrier), ("jit", jax.jit(hvd.barrier))):
            barrier()
            if hvd.rank() == 1:
                time.sleep(0.1)
                (tmp_path / name).touch()
            barrier()
            hvd.synchronize()
            assert (tmp_path / name).exists()

    job.run(check)


def test_compiled_functions_outlive_shutdown(job):
    def check():
        pair = hvd.add_process_set([0, 1])
        step = jax.jit(lambda x: total(after_work(x, 20)))
        in_pair = jax.jit(lambda x: hvd.allreduce(x, process_set=pair))
        if hvd.rank() < 2:
            assert in_pair(1.0) == 1
        pending = step(1.0)
        hvd.shutdown()
        assert pending == 3
        with pytest.raises(jax.errors.JaxRuntimeError, match="not been initialized"):
            step(1.0).block_until_ready()
        with pytest.warns(RuntimeWarning, match="had failed"):
            hvd.shutdown()

        other = hvd.ProcessSet([1, 2])
        hvd.init(process_sets=[other])
        assert step(2.0) == 6
        assert step._cache_size() == 1
        if hvd.rank() < 2:
            with pytest.raises(jax.errors.JaxRuntimeError, match="compile the function again"):
                (in_pair(1.0), hvd.synchronize())
        hvd.remove_process_set(other)

    job.run(check)


def test_exit_waits_for_dispatched_steps_and_needs_no_optax():
    script = """
import sys, time, jax, jax.numpy as jnp
sys.modules["optax"] = None
import roundel.jax as hvd
hvd.init()
step = jax.jit(lambda x: hvd.allreduce((x @ x)[0, 0], op=hvd.Sum))
step(jnp.ones((200, 200))).block_until_ready()
time.sleep(0.5 * hvd.rank())
result = step(jnp.ones((200, 200)))
if hvd.rank() == 1:
    print(result)
"""
    done = launch(2, python_with("jax"), "-c", script, env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr
    assert "400.0" in done.stdout
