"""MASTER_ADDR and MASTER_PORT lead every rank to rank 0, and belong to this job alone."""

import sys

import pytest

from launching import MEET, PACKAGE, ROUNDEL, lines_of, meeting_place, python, variables_of
from namespaces import Cluster

pytestmark = pytest.mark.timeout(180)


def test_one_host_meets_on_loopback(run):
    assert meeting_place(run("-np", 3, *python(MEET))[0], 3)[0] == "127.0.0.1"


def test_a_port_that_is_taken_is_not_chosen(run, cluster):
    take_all_but_some = """
import os, resource, socket, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (16000, 16000))
held = [socket.create_server(("127.0.0.1", port)) for port in range(15000, 29500)]
os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:])
"""
    launcher = cluster.on("a", sys.executable, "-Sc", take_all_but_some, ROUNDEL, "run")
    assert meeting_place(run("-np", 2, *python(MEET), launcher=launcher)[0], 2)[1] >= 29500


@pytest.mark.parametrize("hosts", ["a:1,b:2", "b:2,a:1", "c:1,b:2"])
def test_hosts_meet_at_the_first(run, on_a, cluster, hosts):
    out, _ = run("-np", 3, "-H", hosts, *python(MEET), **on_a)
    assert meeting_place(out, 3)[0] == cluster.address(hosts[0])


@pytest.mark.parametrize("mpirun", ["mpich"], indirect=True)
def test_the_address_is_one_that_the_others_reach(run, mpirun):
    """Docker's bridge is on both hosts, and b has a network to itself."""
    with Cluster(2) as own:
        for host, name, address in [
            ("a", "docker0", "172.17.0.1/16"),
            ("b", "docker0", "172.17.0.1/16"),
            ("b", "private", "10.1.0.1/24"),
        ]:
            own.run(host, "ip", "link", "add", name, "up", "type", "bridge")
            own.run(host, "ip", "address", "add", address, "dev", name)
        for number, host in enumerate("ab", 1):
            own.run(host, "ip", "address", "add", f"10.2.0.{number}/24", "dev", own.interface(host))
        launcher = own.on("a", f"ROUNDEL_MPIRUN={mpirun}", ROUNDEL, "run", "-np", 2, "-H", "b,a")
        assert meeting_place(run(*python(MEET), launcher=launcher)[0], 2)[0] == own.address("b")
        out, _ = run("--network-interface", "10.2.0.0/24", *python(MEET), launcher=launcher)
        assert meeting_place(out, 2)[0] == "10.2.0.2"


def test_two_names_of_a_host_are_one_host(run, on_a, cluster):
    out, _ = run("-np", 3, "-H", f"b,a,{cluster.address('b')}", "env", **on_a)
    names = ["HOROVOD_HOSTNAME", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    places = [" ".join(variables_of(rank, out)[name] for name in names) for rank in range(3)]
    assert places == ["b 0 2 0", "b 1 2 0", "a 0 1 1"]


@pytest.mark.parametrize("mpirun", ["mpich"], indirect=True)
def test_the_users_choice_is_kept_and_an_outer_jobs_is_not(run, on_a, cluster):
    chosen = {"MASTER_ADDR": "b", "MASTER_PORT": "1234"}
    outer = {**chosen, "RANK": "5", "WORLD_SIZE": "7", "NODE_RANK": "2", "TORCHELASTIC_RUN_ID": "x"}
    for hosts, default, kept in [
        ("a:2", "127.0.0.1", "127.0.0.1"),
        ("b,a", cluster.address("b"), "b"),
    ]:
        out, _ = run("-np", 2, "-H", hosts, *python(MEET), env=chosen, **on_a)
        assert meeting_place(out, 2) == (kept, 1234)
        seen = variables_of(1, run("-np", 2, "-H", hosts, "env", env=outer, **on_a)[0])
        assert seen["MASTER_ADDR"] == default
        assert not seen.items() & outer.items()


def test_slurm_names_the_first_node(run):
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n1,n2", "SLURM_TASKS_PER_NODE": "1(x2)"}
    assert b" MASTER_ADDR=n1 MASTER_PORT=" in run("--dry-run", "true", env=env)[0]


def test_a_restarted_job_meets_again(run):
    script = MEET + "sys.exit(rank == 0 and os.environ['ROUNDEL_RESTART_COUNT'] == '0')"
    out, _ = run("-np", 2, "--max-restarts", 1, *python(script))
    assert lines_of(0, out)[1::2] == ["[1]", "[1]"]


def test_a_job_that_a_rank_starts_is_its_own(run):
    script = """
import os, roundel
def place():
    roundel.init()
    names = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")
    return roundel.size(), *(int(os.environ[name]) for name in names)
outer = place()
inner = roundel.run(place, num_proc=3) if roundel.rank() == 1 else []
assert not inner or inner == [(3, rank, 3, 3, inner[0][-1]) for rank in range(3)], inner
print(len(inner), outer[:4])
"""
    # A port that the launcher never chooses.
    env = {"PYTHONPATH": str(PACKAGE.parent), "MASTER_PORT": "1234"}
    script += "assert all(each[-1] != outer[-1] for each in inner)"
    out, _ = run("-np", 2, sys.executable, "-c", script, env=env)
    assert lines_of(1, out) == ["3 (2, 1, 2, 2)"]


def test_mpirun_in_a_rank_starts_a_job_of_its_own(run, on_a, mpirun):
    script = "import os, roundel; roundel.init(); os.write(1, b'%d' % roundel.size())"
    env = {"PYTHONPATH": str(PACKAGE.parent), "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    out, _ = run("-np", 1, mpirun, "-np", 2, sys.executable, "-c", script, env=env, **on_a)
    assert lines_of(0, out) == ["22"]
