"""The cases on two hosts, which are network namespaces of this machine."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from driver.contenders import MPI_FLAVOURS, ROUNDEL, Contender
from driver.results import BARE, alone
from driver.session import Entry, Samples, Session

KIB, MIB = 1 << 10, 1 << 20
SIZES = {"4B": 4, "16KiB": 16 * KIB, "256KiB": 256 * KIB, "4MiB": 4 * MIB, "100MiB": 100 * MIB}
FRAMEWORKS = ("torch", "tensorflow")
SHAPED_BITS_PER_SECOND = 1e9
WIRE_BYTES = 16 * MIB

RAW = "Raw MPI"
ONE_RANK, TWO_RANKS, FP16 = "1 rank a host", "2 ranks a host", "2 ranks a host, fp16"


def _roundel(flavour: str, module: str = "roundel", slots: int = 1) -> Contender:
    rank_variable = MPI_FLAVOURS[flavour]
    return replace(ROUNDEL, module=module, rank_variable=rank_variable, mpi=flavour, slots=slots)


def _raw(flavour: str) -> Contender:
    # mpi4py would take the MPICH that is installed beside it.
    variables = {"MPI4PY_LIBMPI": "libmpi.so.40"} if flavour == "openmpi" else {}
    return replace(_roundel(flavour, "mpi4py"), name=RAW, variables=variables)


def allreduce(session: Session, flavour: str, nbytes: int) -> Samples:
    jobs = session.jobs([_roundel(flavour), _raw(flavour)])
    entries = [Entry(each.name, each, "collectives.allreduce", {"nbytes": nbytes}) for each in jobs]
    for entry in entries:
        session.prepare(entry)
    return session.interleave([entries], 48 if nbytes <= 4 * MIB else 12, block_seconds=0.02)


def wire(session: Session, flavour: str) -> Samples:
    """The bytes that a host's interface sends in an allreduce, headers included."""
    calls = 4
    samples = {}
    for label, slots, compression in (
        (ONE_RANK, 1, "none"),
        (TWO_RANKS, 2, "none"),
        (FP16, 2, "fp16"),
    ):
        contender = _roundel(flavour, slots=slots)
        job = session.jobs([contender]).get(contender)
        if job is None:
            return {}
        options = {"nbytes": WIRE_BYTES, "compression": compression}
        session.prepare(Entry(label, contender, "collectives.mean", options))
        cluster = session.cluster()
        before = sum(cluster.traffic(host).sent for host in cluster.hosts)
        job.run("block", label=label, calls=calls, untimed=0)
        sent = sum(cluster.traffic(host).sent for host in cluster.hosts) - before
        samples[label] = [sent / len(cluster.hosts) / calls]
    return samples


def overlap(session: Session, flavour: str, framework: str) -> Samples:
    """Training on a slow link, with a batch that makes a step alone as long as its allreduce."""
    trainer = _roundel(flavour, f"roundel.{framework}")
    job = session.jobs([trainer]).get(trainer)
    if job is None:
        return {}

    def step(together: bool, rows: int) -> Entry:
        label = trainer.name if together else alone(trainer.name)
        options = {"model": "tall", "together": together, "rows": rows}
        return Entry(label, trainer, f"{framework}_training.step", options)

    def seconds(entry: Entry) -> float:
        session.prepare(entry)
        blocks = [job.run("block", label=entry.label, calls=1, untimed=0) for _ in range(3)]
        return float(min(map(max, blocks)))

    rows = 256
    bare = Entry(BARE, trainer, "collectives.mean", {"nbytes": session.prepare(step(False, rows))})
    session.cluster().shape(SHAPED_BITS_PER_SECOND)
    try:
        communication = seconds(bare)
        for _ in range(2):
            rows = max(1, round(rows * communication / seconds(step(False, rows))))
        steps = [step(False, rows), step(True, rows)]
        for entry in steps:
            session.prepare(entry)
        samples = session.interleave([[*steps, bare]], rounds=10, block_seconds=0)
    finally:
        session.cluster().shape(None)
    session.check_replicas(trainer)
    return samples


CASES: dict[str, Callable[[Session], Samples]] = {
    f"{flavour}:{name}": partial(case, flavour=flavour)
    for flavour in MPI_FLAVOURS
    for name, case in {
        **{name: partial(allreduce, nbytes=nbytes) for name, nbytes in SIZES.items()},
        "wire": partial(wire),
        **{name: partial(overlap, framework=name) for name in FRAMEWORKS},
    }.items()
}
