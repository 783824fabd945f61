import pytest

from harness import Job


@pytest.fixture(scope="session")
def job():
    """Three ranks with one inter-op thread each, so that an op which holds it hangs a test."""
    env = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_NUM_INTEROP_THREADS": "1"}
    with Job(ranks=3, env=env, framework="tensorflow") as started:
        yield started
