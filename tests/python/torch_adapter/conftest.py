import pytest

from harness import Job


@pytest.fixture(scope="session")
def job():
    with Job(ranks=2, env={"OMP_NUM_THREADS": "1"}, timeout=90) as started:
        yield started
