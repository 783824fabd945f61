import pytest

from harness import Job


@pytest.fixture(scope="session")
def job():
    """Three ranks, so that shares are uneven and a process set can leave one out."""
    with Job(3, env={"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}, framework="jax") as ranks:
        yield ranks
