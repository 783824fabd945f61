"""A pytest plug-in: `--across-hosts openmpi` spreads every job of a run over two hosts."""

import sys

import pytest

from harness import Job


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
        # A rank finds PyPI's MPICH through its ancestors, but one from the fork server has others.
        env = {"ROUNDEL_MPI_LIBRARY": f"{sys.prefix}/lib/libmpi.so.12"} if flavour == "mpich" else {}

        def starter(ranks):
            slots = {"a": (ranks + 1) // 2, "b": ranks // 2}
            return cluster.mpirun(flavour, slots, env) if ranks > 1 else None

        Job.default_starter = starter
