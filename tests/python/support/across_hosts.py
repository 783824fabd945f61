"""A pytest plug-in: `--across-hosts openmpi` spreads every job of a run over two hosts."""

import pytest

from harness import Job
from namespaces import library_of


def pytest_addoption(parser):
    parser.addoption(
        "--across-hosts",
        choices=["openmpi", "mpich"],
        help="start the ranks of every Job on two hosts, with this MPI",
    )


@pytest.fixture(scope="session", autouse=True)
def spread_jobs(request):
    if flavour := request.config.getoption("--across-hosts"):
        cluster = request.getfixturevalue("cluster")

        def starter(ranks):
            slots = {"a": (ranks + 1) // 2, "b": ranks // 2}
            return cluster.mpirun(flavour, slots, library_of(flavour)) if ranks > 1 else None

        Job.default_starter = starter
