import pytest

from harness import Job
from overlap import job_across_hosts

ENV = {"OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def one_host():
    with Job(ranks=2, env=ENV, timeout=90, framework="torch") as started:
        yield started


@pytest.fixture(scope="session")
def two_hosts(cluster):
    with job_across_hosts(cluster, {"a": 1, "b": 1}, ENV, "torch", timeout=90) as started:
        yield started


@pytest.fixture(scope="session")
def job(one_host):
    return one_host


@pytest.fixture(scope="module")
def trio():
    with Job(ranks=3, env=ENV, timeout=120, framework="torch") as started:
        yield started


@pytest.fixture(params=["trio", "two_hosts"])
def anywhere(request):
    return request.getfixturevalue(request.param)
