"""JAX's route for accelerators: on a GPU if there is one, and compiled for the CPU in any case."""

import pytest

from harness import Job


def check_collectives(platform):
    import jax
    import jax.numpy as jnp
    from jax.interpreters import mlir

    import roundel.jax as hvd
    from roundel.jax import _primitive

    if jax.default_backend() != platform:
        return False
    if platform == "cpu":
        lowering = _primitive._lower_to_callback
        mlir.register_lowering(_primitive._primitive, lowering, platform="cpu", cacheable=False)

    def step(x):
        mean = hvd.allreduce(x.astype(jnp.bfloat16))
        gradient = jax.grad(lambda y: (hvd.broadcast(y, 1) * x).sum())(x)
        return [mean, hvd.allgather(x), hvd.alltoall(x), hvd.reducescatter(x), gradient]

    rank = hvd.rank()
    x = jax.device_put(jnp.array([rank, 4.0]), jax.devices()[-1])
    expected = [
        [0.5, 4],
        [0, 4, 1, 4],
        [[0, 1], [4, 4]][rank],
        [[0.5], [4]][rank],
        [[0, 0], [0.5, 4]][rank],
    ]
    assert "callback" in jax.jit(step).lower(x).as_text()
    for results in (step(x), jax.jit(step)(x)):
        assert [each.tolist() for each in results] == expected
        assert all(each.devices() == x.devices() for each in results)
    with pytest.raises(Exception, match="disagree on the shape"):
        jax.jit(hvd.allreduce)(jnp.ones(rank + 1)).block_until_ready()
    return True


def test_the_route_for_accelerators_compiled_for_the_cpu():
    with Job(2, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}) as job:
        assert job.run(check_collectives, "cpu") == [True, True]


def test_on_a_gpu():
    pytest.importorskip("jax_plugins", reason="JAX has no plug-in for a GPU")
    with Job(2, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}) as job:
        if not all(job.run(check_collectives, "gpu")):
            pytest.skip("JAX sees no GPU")
