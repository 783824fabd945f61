"""JAX's route for accelerators: on a GPU if there is one, and compiled for the CPU in any case."""

import importlib.util

import numpy as np
import pytest

import roundel
from harness import Job
from tests.python.transport.device import routes
from tests.python.transport.device.references import check_keras_fit

on_jax = routes.applies_to("cpu", "staged", framework="jax")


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
    return jax.jit(step).lower(x).as_text()


def check_the_callback():
    import jax
    from jax.interpreters import mlir

    from roundel.jax import _primitive

    lowering = _primitive._lower_to_callback
    mlir.register_lowering(_primitive._primitive, lowering, platform="cpu", cacheable=False)
    assert "callback" in check_collectives(jax.devices()[-1])


@routes.applies_to("cpu", "staged", framework="jax", ranks=[2])
def test_the_route_for_accelerators_compiled_for_the_cpu(setup):
    with Job(2, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}, framework="jax") as job:
        job.run(check_the_callback)


def run_on_own_device(setup, job, check):
    platform = "cpu" if setup.route == "cpu" else "gpu"

    def on_rank():
        import jax

        if jax.default_backend() != platform:
            return False
        device = jax.devices()[roundel.local_rank() % jax.device_count()]
        with jax.default_device(device):
            check(device)
        return True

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
