"""The test hosts are what the other tests take them for."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from namespaces import SUBNET

SEND = """
from mpi4py import MPI
world = MPI.COMM_WORLD
world.Bcast(bytearray(8 << 20))
names = world.gather(MPI.Get_processor_name())
if world.rank == 0:
    print(*names)
"""


def test_hosts_reach_each_other_and_nothing_else(cluster):
    assert cluster.run("a", "ssh", "b", "hostname") == "b\n"
    for host in cluster.hosts:
        (route,) = cluster.run(host, "ip", "route").splitlines()
        assert route.startswith(f"{SUBNET} dev {cluster.interface(host)} ")


@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
def test_messages_cross_the_link(cluster, flavour):
    before = cluster.traffic("b").received
    library = {"openmpi": "libmpi.so.40", "mpich": f"{sys.prefix}/lib/libmpi.so.12"}[flavour]
    mpirun = cluster.mpirun(flavour, {"a": 1, "b": 1}, {"MPI4PY_LIBMPI": library})
    output = subprocess.check_output([*mpirun, sys.executable, "-c", SEND], text=True, timeout=60)
    assert output == "a b\n"
    assert 8 << 20 < cluster.traffic("b").received - before < 9 << 20


def test_shaping_can_be_lifted(cluster):
    cluster.shape(1e9)
    assert "rate 1Gbit" in cluster.run("b", "tc", "qdisc")
    cluster.shape(None)
    assert "tbf" not in cluster.run("b", "tc", "qdisc")


@pytest.mark.parametrize(("needed", "outcome"), [("", "1 skipped"), ("1", "1 error")])
def test_a_test_without_its_hosts_skips_unless_they_are_needed(tmp_path, needed, outcome):
    test = f"{__file__}::test_shaping_can_be_lifted"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", test],
        env={**os.environ, "PATH": str(tmp_path), "ROUNDEL_TEST_NEEDS_HOSTS": needed},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert outcome in done.stdout.splitlines()[-1]
    assert "test hosts" in done.stdout


@pytest.mark.usefixtures("cluster")
def test_nothing_outlives_a_killed_owner():
    script = (
        "from namespaces import Cluster\n"
        "with Cluster(1) as c: print(c.folder, *c.processes('a'), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, **pipes
    ) as owner:
        folder, sshd = owner.stdout.readline().split()
        owner.kill()
    deadline = time.monotonic() + 30
    while Path(folder).exists() or Path(f"/proc/{sshd}/ns/net").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
