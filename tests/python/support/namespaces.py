"""Hosts made of Linux namespaces, each with its own name, network interface and sshd.

The hosts see this machine's files and process ids, but not its network: they are joined by a bridge
that has a namespace to itself. No namespace has a name, so clusters cannot collide. Each is held by
a process that empties it once the `Cluster` is closed or its owner has died.
"""

import contextlib
import os
import shutil
import signal
import string
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

SUBNET = "10.77.0.0/24"
UNPLUGGED = "unplugged"
"""A name that resolves on every host, to an address of the subnet that nobody has."""

_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_PACKAGES = {
    "unshare": "util-linux",
    "nsenter": "util-linux",
    "ip": "iproute2",
    "tc": "iproute2",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "sshd": "openssh-server",
}
_NAMESPACES = ["--net", "--uts", "--ipc", "--mount"]
_TIMEOUT = 60

# $1 is the cluster's folder, $2 the host's name, $3 its interface and $4 its address. UCX tells
# machines apart by boot_id, and finds interfaces under /sys.
_BOOT = """
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd
if [ -d ~root/.ssh ]; then mount -t tmpfs -o mode=700 tmpfs ~root/.ssh; fi
mount --bind "$1/hosts" /etc/hosts
mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
mount --bind "$1/ssh_config" /etc/ssh/ssh_config
mount --bind "$1/boot_id.$2" /proc/sys/kernel/random/boot_id
echo "$2" > /proc/sys/kernel/hostname
ip link set lo up
ip address add "$4/24" dev "$3"
ip link set "$3" up
"$(command -v sshd)" -f "$1/sshd_config" -E "$1/sshd.$2.log"
until [ -s /run/sshd.pid ]; do sleep 0.01; done
"""


class UnavailableError(RuntimeError):
    """This machine lacks a program or a right that is needed."""


class Traffic(NamedTuple):
    """Bytes through an interface since it was made, headers included."""

    sent: int
    received: int


def find_mpirun(flavour: str) -> Path:
    """The launcher of "openmpi" (Debian's) or "mpich" (PyPI's, beside this interpreter)."""
    path, remedy = {
        "openmpi": (Path("/usr/bin/mpirun.openmpi"), "apt-get install openmpi-bin"),
        "mpich": (Path(sys.executable).parent / "mpirun", "pip install mpich"),
    }[flavour]
    if not path.exists():
        raise UnavailableError(f"there is no {path}; {remedy}")
    return path


def library_of(flavour: str) -> dict[str, str]:
    """Variables for ranks that cannot find PyPI's MPICH by their parents, as forked ones cannot."""
    return {"ROUNDEL_MPI_LIBRARY": f"{sys.prefix}/lib/libmpi.so.12"} if flavour == "mpich" else {}


class Cluster:
    """Hosts named a, b, c and so on, which reach each other by ssh without a password.

    Each sshd also listens on `other_port`, where it accepts `other_key` and nothing else.
    """

    other_port = 2222

    def __init__(self, n_hosts: int = 2) -> None:
        self.hosts = list(string.ascii_lowercase[:n_hosts])
        self._holders: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> "Cluster":
        _check_requirements()
        self.folder = Path(tempfile.mkdtemp(prefix="roundel-cluster-"))
        self.other_key = self.folder / "other_key"
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        while self._holders:
            self._holders.popitem()[1].communicate(timeout=_TIMEOUT)
        shutil.rmtree(self.folder, ignore_errors=True)

    def address(self, host: str) -> str:
        return SUBNET.replace("0/24", str(self.hosts.index(host) + 1))

    def interface(self, host: str) -> str:
        return f"eth{self.hosts.index(host)}{host}"

    def on(self, host: str, *command: object) -> list[str]:
        """The arguments of a process that becomes `command` on `host`, in the same directory."""
        enter = [_tool("nsenter"), f"--target={self._holders[host].pid}", *_NAMESPACES]
        script = f'exec {" ".join(enter)} /usr/bin/env --chdir="$PWD" -- "$@"'
        return ["/bin/sh", "-c", script, "sh", *map(str, command)]

    def mpirun(
        self,
        flavour: str,
        slots: Mapping[str, int],
        env: Mapping[str, str] | None = None,
        program: Path | None = None,
    ) -> list[str]:
        """What to put before a command to run it on `slots`, unbound, from the first host.

        Every rank gets `env`. `program` is another installation's mpirun of the same flavour.
        """
        env = env or {}
        ranks = sum(slots.values())
        hosts = ",".join(f"{host}:{count}" for host, count in slots.items())
        if flavour == "openmpi":
            flags = ["--allow-run-as-root", "--bind-to", "none", "--map-by", "slot", "-H", hosts]
            flags += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader,tcp"]
            if ranks > len(os.sched_getaffinity(0)):  # Each host believes the CPUs to be its own.
                flags += ["--mca", "mpi_yield_when_idle", "1"]
            flags += [word for name in env for word in ("-x", name)]
        else:
            flags = ["-launcher", "ssh", "-hosts", hosts]
        assignments = [f"{name}={value}" for name, value in env.items()]
        mpirun = program or find_mpirun(flavour)
        return self.on(self.hosts[0], *assignments, mpirun, *flags, "-np", ranks)

    def traffic(self, host: str) -> Traffic:
        table = Path(f"/proc/{self._holders[host].pid}/net/dev").read_text()
        fields = table.partition(f"{self.interface(host)}:")[2].split()
        return Traffic(sent=int(fields[8]), received=int(fields[0]))

    def shape(self, bits_per_second: float | None) -> None:
        """Limits what each host sends, or with None lifts the limit."""
        discipline = ["noqueue"]
        if bits_per_second is not None:
            # A millisecond's worth, but at least the 64 KiB that TCP hands over at once.
            burst = max(int(bits_per_second / 8000), 96 << 10)
            discipline = f"tbf rate {bits_per_second:.0f}bit burst {burst} latency 100ms".split()
        for host in self.hosts:
            self.run(
                host, "tc", "qdisc", "replace", "dev", self.interface(host), "root", *discipline
            )

    def run(self, host: str, *command: object) -> str:
        """Runs an administrator's command, which must succeed, and returns what it printed."""
        return _run(*self.on(host, *command))

    def processes(self, host: str) -> list[int]:
        """The ids of everything that runs on the host, its sshd included."""
        return _neighbours(self._holders[host].pid)

    def root(self, host: str) -> Path:
        """The host's "/", with its own mounts, as this process can reach it."""
        return Path(f"/proc/{self._holders[host].pid}/root")

    def _start(self) -> None:
        for name in ("switch", *self.hosts):
            self._holders[name] = subprocess.Popen(
                [_tool("unshare"), *_NAMESPACES, sys.executable, "-IS", __file__, self.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        self._write_files()
        for holder in self._holders.values():
            if holder.stdout is None or not holder.stdout.readline():
                raise RuntimeError("a namespace could not be made")
        links = ["ip link add switch up type bridge"]
        for host in self.hosts:
            peer = f"peer name {self.interface(host)} netns {self._holders[host].pid}"
            links.append(f"ip link add to-{host} up master switch type veth {peer}")
        self.run("switch", "sh", "-ec", "\n".join(links))
        for host in self.hosts:
            arguments = [self.folder, host, self.interface(host), self.address(host)]
            self.run(host, "sh", "-ec", _BOOT, "sh", *arguments)

    def _write_files(self) -> None:
        folder = self.folder
        for key in ("host_key", "key", "other_key"):
            _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(folder / key))
        files = {
            "hosts": [
                "127.0.0.1 localhost",
                "::1 localhost",
                *(f"{self.address(host)} {host}" for host in self.hosts),
                f"{SUBNET.replace('0/24', '254')} {UNPLUGGED}",
            ],
            "nsswitch.conf": [f"{each}: files" for each in ("passwd", "group", "shadow", "hosts")],
            "known_hosts": [f"* {(folder / 'host_key.pub').read_text().strip()}"],
            "ssh_config": [
                f"IdentityFile {folder}/key",
                "IdentityAgent none",
                f"GlobalKnownHostsFile {folder}/known_hosts",
                "UserKnownHostsFile /dev/null",
                "KexAlgorithms curve25519-sha256",  # The default takes ten times as long.
                "LogLevel ERROR",
            ],
            "sshd_config": [
                "Port 22",
                f"Port {self.other_port}",
                "PidFile /run/sshd.pid",
                f"HostKey {folder}/host_key",
                f"AuthorizedKeysFile {folder}/key.pub",
                "AuthenticationMethods publickey",
                "StrictModes no",
                "MaxStartups 100",
                f"SetEnv HOME={folder}",  # Keeps the user's shell profile out.
                f"Match LocalPort {self.other_port}",
                f"AuthorizedKeysFile {folder}/other_key.pub",
            ],
            **{f"boot_id.{host}": [str(uuid.uuid4())] for host in self.hosts},
        }
        for name, lines in files.items():
            (folder / name).write_text("\n".join(lines) + "\n")


def _tool(name: str) -> str:
    path = shutil.which(name, path=_PATH)
    if path is None:
        raise UnavailableError(f"test hosts need {name}; apt-get install {_PACKAGES[name]}")
    return path


def _run(*command: str) -> str:
    result = subprocess.run(
        command,
        env={**os.environ, "PATH": _PATH},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT,
        check=False,
    )
    if result.returncode != 0:
        raise RuntimeError(f"{command} failed: {result.stderr.strip()}")
    return result.stdout


def _check_requirements() -> None:
    if os.geteuid() != 0:
        raise UnavailableError("only root may make the namespaces that serve as test hosts")
    for name in _PACKAGES:
        _tool(name)
    trial = "ip link add type bridge; ip link add type veth; mount -t sysfs sysfs /sys"
    try:
        _run("unshare", *_NAMESPACES, "sh", "-ec", trial)
    except RuntimeError as error:
        raise UnavailableError(f"no right to make namespaces for test hosts: {error}") from None


def _neighbours(pid: int) -> list[int]:
    """The other processes in the network namespace of `pid`."""
    namespace = Path(f"/proc/{pid}/ns/net").readlink()
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(entry.name) != pid and (entry / "ns/net").readlink() == namespace:
                found.append(int(entry.name))
    return found


def _hold(folder: str) -> None:
    """Keeps new namespaces alive until standard input closes, then ends what was started there."""
    if _neighbours(os.getpid()):
        sys.exit("this must be the first process of a new network namespace")
    print("ready", flush=True)
    sys.stdin.read()
    while left := _neighbours(os.getpid()):
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _hold(sys.argv[1])
