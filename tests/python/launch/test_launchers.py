"""Real jobs of the engine, started by the command lines that people already have."""

import sys

import pytest

from launching import PACKAGE, ROUNDEL, TIMEOUT, eventually
from namespaces import find_mpirun

pytestmark = pytest.mark.timeout(120)

# Each job waits for the other, so the two are sure to be up at once.
TRAIN = """
import os, sys, time, roundel
job = int(sys.argv[1])
roundel.init()
open(f"up.{job}", "w").close()
while not os.path.exists(f"up.{3 - job}"):
    time.sleep(0.01)
total = roundel.allreduce(job * 100 + roundel.rank(), op=roundel.Sum)
os.write(1, f"rank={roundel.rank()},{roundel.local_size()},{total}\\n".encode())
"""
CLASSIC = "--allow-run-as-root -bind-to none -map-by slot -x PATH -mca pml ob1 -np 4 -H a:2,b:2"


@pytest.mark.parametrize(
    ("flavour", "line", "local_sizes"),
    [
        ("openmpi", "mpirun -np 2", [2, 2]),
        ("mpich", "mpirun -np 2", [2, 2]),
        ("mpich", "mpirun -np 2 -ppn 2 --prepend-rank", [2, 2]),
        ("mpich", "mpirun -np 2 -ppn 2 -l", [2, 2]),
        ("openmpi", f"mpirun {CLASSIC}", [2, 2, 2, 2]),
        ("mpich", "roundel -np 2", [2, 2]),
        ("mpich", "roundel -np 2 --mpi", [2, 2]),
        ("mpich", "roundel -np 3 -H a:2,b:2", [2, 2, 1]),
        ("openmpi", "roundel -np 3 -H b:1,a:2", [1, 2, 2]),
    ],
)
def test_two_jobs_at_once(start, cluster, tmp_path, flavour, line, local_sizes):
    mpirun = find_mpirun(flavour)
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "roundel").symlink_to(PACKAGE)
    program, *flags = line.split()
    launcher = cluster.on("a", *([mpirun] if program == "mpirun" else [ROUNDEL, "run"]), *flags)
    env = {"ROUNDEL_MPIRUN": str(mpirun), "OMPI_MCA_rmaps_base_oversubscribe": "1"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    jobs = {1: start(sys.executable, "train.py", 1, launcher=launcher, env=env)}
    # Two mpiruns of Open MPI 4.1 that start together race to make their common folder in /tmp.
    eventually(lambda: (tmp_path / "up.1").exists() or jobs[1].poll() is not None)
    jobs[2] = start(sys.executable, "train.py", 2, launcher=launcher, env=env)
    for number, job in jobs.items():
        out, err = job.communicate(timeout=TIMEOUT)
        assert job.returncode == 0, err
        total = sum(number * 100 + rank for rank in range(len(local_sizes)))
        reports = sorted(line.partition("rank=")[2] for line in out.decode().splitlines())
        assert reports == [f"{rank},{size},{total}" for rank, size in enumerate(local_sizes)]
