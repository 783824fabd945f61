"""JAX's routes: on a GPU if there is one, on the double, and by the callback for other devices."""

import contextlib
import importlib.util
from unittest import mock

import numpy as np
import pytest

import roundel
from harness import Job
from tests.python.transport.device import carriers, routes
from tests.python.transport.device.references import check_keras_fit

on_jax = routes.applies_to("cpu", *routes.DIRECT, framework="jax")


def check_collectives(device):
    import jax
    import jax.numpy as jnp

    import roundel.jax as hvd

    rank, size = hvd.rank(), hvd.size()

    def step(x):
        mean = hvd.allreduce(x.astype(jnp.bfloat16))
        gradient = jax.grad(lambda y: (hvd.broadcast(y, size - 1) * x).sum())(x)
        return [mean, hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x), gradient]

    rows = np.arange(size * size, dtype=np.float32).reshape(size, size)
    mean = rows.mean(0)
    x = jax.device_put(rows[rank], device)
    expected = [mean, rows.ravel(), rows[:, rank], mean[rank, None], mean * (rank == size - 1)]
    for results in (step(x), jax.jit(step)(x)):
        assert [each.tolist() for each in results] == [each.tolist() for each in expected]
        assert all(each.devices() == {device} for each in results)
    if size > 1:
        with pytest.raises(Exception, match="disagree on the shape"):
            jax.jit(hvd.allreduce)(jnp.ones(rank + 1)).block_until_ready()
        with contextlib.suppress(Exception):
            hvd.barrier()  # It reports the failure once more, and so clears it.
        with pytest.raises(Exception, match="but they sent"):
            jax.jit(hvd.allgather)(jnp.ones(rank + 1)).block_until_ready()
        with contextlib.suppress(Exception):
            hvd.barrier()
    return jax.jit(step).trace(x)


def check_the_callback():
    import jax
    from jax.interpreters import mlir

    from roundel.jax import _primitive

    lowering = _primitive._lower_to_callback
    mlir.register_lowering(_primitive._primitive, lowering, platform="cpu", cacheable=False)
    assert "callback" in check_collectives(jax.devices()[-1]).lower().as_text()


@routes.applies_to("cpu", framework="jax", ranks=[2])
def test_the_route_for_accelerators_compiled_for_the_cpu(setup):
    with Job(2, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}, framework="jax") as job:
        job.run(check_the_callback)


def run_on_own_device(setup, job, check):
    platform = "gpu" if setup.route in carriers.ON_CUDA else "cpu"

    def on_rank():
        import jax

        if jax.default_backend() != platform:
            return False
        device = jax.devices()[roundel.local_rank() % jax.device_count()]
        with jax.default_device(device), carriers.carried_by(setup.route):
            check(device)
        return True

    if setup.route in carriers.ON_THE_DOUBLE:
        # A call of its own, since merely unpickling `on_rank` may import the adapter.
        job.run(carriers.run_xla_on_the_double)
    if not all(job.run(on_rank)):
        pytest.skip("JAX sees no GPU; it needs its CUDA plug-in")


@on_jax
def test_keras_on_jax(setup, job):
    if not importlib.util.find_spec("scipy"):
        pytest.skip("Keras' JAX back end needs SciPy, which JAX brought before 0.12")

    def check(device):
        assert check_keras_fit().devices() == {device}

    run_on_own_device(setup, job, check)


@on_jax
def test_jax_eagerly_and_under_jit(setup, job):
    run_on_own_device(setup, job, check_collectives)


@routes.applies_to(*routes.DIRECT, framework="jax")
def test_what_is_compiled_for_cuda_calls_no_python(setup, job):
    def check(device):
        text = check_collectives(device).lower(lowering_platforms=("cuda",)).as_text()
        assert "@roundel_allreduce" in text
        assert "callback" not in text

    run_on_own_device(setup, job, check)


@routes.applies_to(*routes.DIRECT, framework="jax", ranks=[2])
def test_a_compiled_call_pairs_with_an_eager_one(setup, job):
    def check(device):
        import jax

        import roundel.jax as hvd
        from roundel.jax import _platforms

        x = jax.device_put(np.float32([hvd.rank()]), device)
        assert jax.jit(hvd.allreduce)(x).tolist() == [0.5]
        with contextlib.ExitStack() as posing:
            if setup.route in carriers.ON_THE_DOUBLE:
                posing.enter_context(mock.patch.object(_platforms, "_is_cuda", return_value=True))
                posing.enter_context(mock.patch.object(_platforms, "_has_cuda", return_value=True))
            either = jax.jit(hvd.allreduce) if hvd.rank() == 0 else hvd.allreduce
            assert either(x).tolist() == [0.5]

    run_on_own_device(setup, job, check)


@routes.applies_to(*routes.DIRECT, framework="jax", ranks=[2])
def test_replicas_are_compared_with_hardly_a_copy_to_the_host(setup, job):
    def check(device):
        import jax
        import jax.numpy as jnp
        import optax

        import roundel.jax as hvd

        optimizer = hvd.DistributedOptimizer(optax.sgd(0.01))
        weights = {"kernel": jnp.ones(3000)}
        state = optimizer.init(weights)

        @jax.jit
        def step(weights, state):
            updates, state = optimizer.update(weights, state, weights)
            return optax.apply_updates(weights, updates), state

        def train(weights, state, steps):
            for _ in range(steps):
                weights, state = jax.block_until_ready(step(weights, state))
            return weights, state

        weights, state = train(weights, state, 35)
        if setup.route in carriers.ON_THE_DOUBLE:
            double = carriers.the_double()
            before = double.gpu_double_downloaded_bytes(), double.gpu_double_host_waits()
            weights, state = train(weights, state, 10)
            assert (double.gpu_double_downloaded_bytes(), double.gpu_double_host_waits()) == before
        with pytest.raises(Exception, match=r"the replicas differ: .*kernel"):
            train({"kernel": weights["kernel"] + hvd.rank()}, state, 200)
        with contextlib.suppress(Exception):
            hvd.barrier()

    if not importlib.util.find_spec("optax"):
        pytest.skip("it needs Optax")
    run_on_own_device(setup, job, check)
