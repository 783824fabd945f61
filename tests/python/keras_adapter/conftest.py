import pytest

from harness import Job


@pytest.fixture(scope="session")
def job():
    with Job(ranks=2, env={"TF_CPP_MIN_LOG_LEVEL": "2"}) as started:
        yield started
