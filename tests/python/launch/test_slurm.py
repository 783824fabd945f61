"""A real Slurm, whose daemons run on test hosts of their own."""

import os
import shlex
import shutil
import sys

import pytest

from launching import MEET, PACKAGE, ROUNDEL, TIMEOUT, eventually, meeting_place, python
from namespaces import Cluster, library_of

pytestmark = pytest.mark.long

CONFIG = """\
ClusterName=test
SlurmctldHost=a
SlurmUser=root
AuthType=auth/munge
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir={folder}/spool.%n
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
MpiDefault=none
NodeName=a,b CPUs=4
PartitionName=all Nodes=a,b Default=YES
"""
TRAIN = """
import os, sys, time, roundel
roundel.init()
if len(sys.argv) > 1:
    open(sys.argv[1], "w").close()
    while not os.path.exists(sys.argv[2]):
        time.sleep(0.01)
total = roundel.allreduce(roundel.rank() + 1, op=roundel.Sum)
os.write(1, f"{roundel.rank()}/{roundel.size()} on {os.uname().nodename}: {total}\\n".encode())
"""
PYTHON = [sys.executable, "-c", TRAIN]
ON_BOTH = ["0/3 on a: 6", "1/3 on a: 6", "2/3 on b: 6"]


@pytest.fixture(scope="module")
def slurm():
    """What to put before a command to run it on the login node."""
    if not shutil.which("sbatch"):
        pytest.skip("there is no Slurm; apt-get install slurm-wlm")
    with Cluster(2) as cluster:
        config, key = cluster.folder / "slurm.conf", cluster.folder / "munge.key"
        config.write_text(CONFIG.format(folder=cluster.folder))
        # slurmd insists on a plugin. This one, unused, asks nothing of the system's cgroups.
        (cluster.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        setting = f"SLURM_CONF={config}"
        files = [f"--{name}-file=/run/munge/{name}" for name in ("log", "pid", "seed")]
        for host in cluster.hosts:
            cluster.run(host, "mkdir", "/run/munge", "/run/slurm-state")
            cluster.run(host, "munged", "--force", f"--key-file={key}", *files)
        cluster.run("a", setting, "slurmctld")
        for host in cluster.hosts:
            cluster.run(host, setting, "slurmd")
        eventually(lambda: cluster.run("a", setting, "sinfo", "-ho", "%t %D") == "idle 2\n")
        yield cluster.on("a", setting, f"PYTHONPATH={PACKAGE.parent}")


def reports(output):
    return sorted(output.decode().splitlines())


def test_two_jobs_of_srun_share_a_node(start, slurm):
    srun = [*slurm, "srun", "-n", "2", "-N", "1", "-w", "b", *PYTHON]
    for job in [start("one", "two", launcher=srun), start("two", "one", launcher=srun)]:
        out, err = job.communicate(timeout=TIMEOUT)
        assert (job.returncode, reports(out)) == (0, ["0/2 on b: 3", "1/2 on b: 3"]), err


def test_srun_across_nodes(run, slurm):
    # The package under test lies outside the environment that has MPICH.
    env = library_of("mpich")
    out, _ = run("srun", "--mpi=pmi2", "-N", 2, "-n", 3, *PYTHON, launcher=slurm, env=env)
    assert reports(out) == ON_BOTH


def test_batch_script_on_one_node(run, slurm, tmp_path):
    script = f"{shlex.join(PYTHON)}\n{ROUNDEL} run --no-prefix {shlex.join(PYTHON)}"
    run("sbatch", "--wait", "-n", 2, "-w", "b", "-o", "log", "--wrap", script, launcher=slurm)
    assert reports((tmp_path / "log").read_bytes()) == ["0/1 on b: 1", "0/2 on b: 3", "1/2 on b: 3"]


@pytest.mark.parametrize("nodes", ["a,b", "b"])
def test_ranks_of_an_allocation_meet_at_its_first_node(run, slurm, mpirun, nodes):
    command = [ROUNDEL, "run", "-np", 3, *python(MEET)]
    out, _ = run("salloc", "-w", nodes, *command, launcher=slurm, env={"ROUNDEL_MPIRUN": mpirun})
    assert meeting_place(out, 3)[0] == ("127.0.0.1" if nodes == "b" else "a")


@pytest.mark.parametrize("allocator", ["salloc", "sbatch"])
def test_launcher_fills_the_allocation_without_ssh(run, slurm, mpirun, tmp_path, allocator):
    (tmp_path / "ssh").symlink_to(shutil.which("false"))
    env = {"ROUNDEL_MPIRUN": mpirun, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    launcher = [str(ROUNDEL), "run", "--no-prefix"]
    if allocator == "salloc":
        out, _ = run("salloc", "-N", 2, *launcher, "-np", 3, *PYTHON, launcher=slurm, env=env)
    else:
        batch = ["sbatch", "--wait", "-o", "log", "-N", 2, "--ntasks-per-node", 2, "-n", 3]
        run(*batch, "--wrap", shlex.join(launcher + PYTHON), launcher=slurm, env=env)
        out = (tmp_path / "log").read_bytes()
    assert reports(out) == ON_BOTH
