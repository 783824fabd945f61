"""Who competes, and how each is started on equal terms."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

PACKAGE_ROOT = Path(__file__).resolve().parents[2] / "python"
LAUNCHER = PACKAGE_ROOT / "roundel" / "bin" / "roundel"
# The peers with an environment in `peers_folder()`. Gloo runs on the same PyTorch as Roundel.
INSTALLED_APART = ("openmpi", "intelmpi", "horovod")


def peers_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ROUNDEL_DEV_CACHE") or caches / "roundel").absolute() / "peers"


@dataclass(frozen=True)
class Contender:
    name: str
    # What a rank imports.
    module: str
    # Its name in `--peers`, unless it is Roundel.
    peer: str | None = None
    # A program in that environment and its flags. The default is `roundel run`.
    launcher: tuple[str, ...] = ()
    rank_variable: str = "ROUNDEL_RANK"
    variables: Mapping[str, str] = field(default_factory=dict, hash=False)
    # The MPI whose mpirun starts it on two hosts, with `slots` ranks on each.
    mpi: str | None = None
    slots: int = 1

    @property
    def python(self) -> Path:
        if self.peer in INSTALLED_APART:
            return peers_folder() / self.peer / "bin" / "python"
        return Path(sys.executable)

    def command(self, ranks: int) -> list[str]:
        """The words that run a Python script as so many ranks."""
        launcher = [str(LAUNCHER), "run"]
        if self.launcher:
            launcher = [str(self.python.with_name(self.launcher[0])), *self.launcher[1:]]
        return [*launcher, "-np", str(ranks), str(self.python)]

    def environment(self) -> dict[str, str]:
        """What its ranks get on top of the driver's own variables."""
        variables = {"CUDA_VISIBLE_DEVICES": "", "KERAS_BACKEND": "tensorflow"}
        if self.peer in INSTALLED_APART:
            # Roundel's own `horovod` package must not stand in for the real one.
            variables |= {"PYTHONPATH": "", "PYTHONNOUSERSITE": "1"}
            variables["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
        else:
            variables["PYTHONPATH"] = str(PACKAGE_ROOT)
        return {**variables, **self.variables}


ROUNDEL = Contender("Roundel", "roundel")
STAGING = Contender("Roundel, only staging", "roundel", variables={"ROUNDEL_DIRECT_READ": "never"})
OPEN_MPI = Contender(
    "Open MPI",
    "mpi4py",
    peer="openmpi",
    launcher=("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    rank_variable="OMPI_COMM_WORLD_RANK",
    variables={"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "PRTE_MCA_prte_if_include": "lo"},
)
INTEL_MPI = Contender(
    "Intel MPI",
    "mpi4py",
    peer="intelmpi",
    launcher=("mpiexec.hydra", "-bootstrap", "fork", "-hosts", "127.0.0.1", "-iface", "lo"),
    rank_variable="PMI_RANK",
    variables={"I_MPI_FABRICS": "shm", "I_MPI_PIN": "0"},
)
HOROVOD = Contender(
    "Horovod",
    "horovod.torch",
    peer="horovod",
    launcher=("mpiexec.hydra", "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"),
    rank_variable="PMI_RANK",
    variables={"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"},
)
GLOO = Contender("Gloo", "torch.distributed", peer="gloo", variables={"GLOO_SOCKET_IFNAME": "lo"})

BACK_END = Contender("Roundel in torch.distributed", "roundel.torch.c10d")

PEERS = (*INSTALLED_APART, "gloo", "torchrec")
# With the variable in which each gives the rank.
MPI_FLAVOURS = {"openmpi": "OMPI_COMM_WORLD_RANK", "mpich": "PMI_RANK"}


@dataclass(frozen=True)
class Placement:
    """The CPUs, thread counts and allocator settings that `roundel run` picks. All get them."""

    cpus: list[list[int]]
    variables: dict[str, str]

    @staticmethod
    def of_launcher(ranks: int) -> "Placement":
        probe = (
            "import json, os;"
            "print(json.dumps([int(os.environ['ROUNDEL_RANK']), list(os.sched_getaffinity(0)),"
            "{k: v for k, v in os.environ.items() if 'MALLOC_' in k or k.endswith('_THREADS')}]))"
        )
        output = subprocess.check_output(
            [*ROUNDEL.command(ranks), "-c", probe], stdin=subprocess.DEVNULL, text=True, timeout=60
        )
        replies = sorted(json.loads(line.partition(":")[2]) for line in output.splitlines())
        return Placement([cpus for _, cpus, _ in replies], variables=replies[0][2])
