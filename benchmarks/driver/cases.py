"""What is measured. A case returns its samples by label."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from driver import grid, hosts
from driver.contenders import (
    BACK_END,
    GLOO,
    HOROVOD,
    OPEN_MPI,
    ROUNDEL,
    STAGING,
    Contender,
    peers_folder,
)
from driver.hosts import FRAMEWORKS, KIB, MIB
from driver.isolation import die_with_parent
from driver.jobs import BenchmarkError
from driver.results import (
    BARE,
    CHECKED,
    FLAT,
    LOCAL_ADD,
    SHARDED,
    TRACED,
    UNCHECKED,
    ZERO,
    alone,
    state_of,
)
from driver.session import Entry, Samples, Session

SUITES = ("collectives", "training", "hosts", "recommender")
GIB = 1 << 30
ALLREDUCE_SIZES = {
    "4B": 4,
    "1KiB": KIB,
    "16KiB": 16 * KIB,
    "64KiB": 64 * KIB,
    "256KiB": 256 * KIB,
    "1MiB": MIB,
    "4MiB": 4 * MIB,
    "16MiB": 16 * MIB,
    "100MiB": 100 * MIB,
}
MEMORY_SIZES = {"100MiB": 100 * MIB, "1GiB": GIB}
MESSAGE_SIZES = {"8B": 8, "4MiB": 4 * MIB}
EXCHANGES = ("alltoall", "allgather", "broadcast", "reducescatter")
MODELS = ("conv", "wide", "deep")

EVERYONE = (ROUNDEL, STAGING, OPEN_MPI, HOROVOD, GLOO)
BACK_ENDS = (BACK_END, GLOO)
DDP = replace(GLOO, name="DDP on Gloo")
OUR_DDP = replace(BACK_END, name="DDP on Roundel")
TRAINERS = {
    "torch": (replace(ROUNDEL, module="roundel.torch"), HOROVOD, OUR_DDP, DDP),
    "tensorflow": (
        replace(ROUNDEL, module="roundel.tensorflow"),
        replace(HOROVOD, module="horovod.tensorflow"),
    ),
}


def _compare(session: Session, groups: Sequence[Sequence[Entry]], rounds: int) -> Samples:
    jobs = session.jobs([entry.contender for group in groups for entry in group])
    groups = [[entry for entry in group if entry.contender in jobs] for group in groups]
    for group in groups:
        for entry in group:
            session.prepare(entry)
    return session.interleave(groups, rounds, block_seconds=0.008)


def _collective(
    session: Session, builder: str, rounds: int, *references: Entry, **options: Any
) -> Samples:
    def entries(*contenders: Contender) -> list[Entry]:
        return [Entry(each.name, each, f"collectives.{builder}", options) for each in contenders]

    # The close races share a group, so that no slow contender's block comes between them.
    close = [*references, *entries(ROUNDEL, STAGING, OPEN_MPI)]
    return _compare(session, [close, entries(HOROVOD, BACK_END, GLOO)], rounds)


def allreduce(session: Session, nbytes: int) -> Samples:
    local = Entry(LOCAL_ADD, ROUNDEL, "collectives.local_add", {"nbytes": nbytes})
    return _collective(session, "allreduce", 48 if nbytes <= 4 * MIB else 24, local, nbytes=nbytes)


def resnet50(session: Session) -> Samples:
    flat = Entry(FLAT, ROUNDEL, "collectives.resnet50", {"flat": True})
    return _collective(session, "resnet50", 20, flat, flat=False)


def exchange(session: Session, collective: str) -> Samples:
    return _collective(session, "exchange", 48, collective=collective, nbytes=4 * MIB)


def ping_pong(session: Session, nbytes: int) -> Samples:
    options = {"nbytes": nbytes}
    entries = [Entry(each.name, each, "messages.ping_pong", options) for each in BACK_ENDS]
    return _compare(session, [entries], rounds=48)


def grid_cell(session: Session, collective: str, nbytes: int) -> Samples:
    options = {"collective": "allreduce_anew" if collective == "allreduce" else collective}
    entries = [
        Entry(each.name, each, "collectives.exchange", options | {"nbytes": nbytes})
        for each in grid.CONTENDERS
    ]
    return _compare(session, [entries], rounds=40 if nbytes <= 4 * MIB else 16)


def idle(session: Session, waiting: bool) -> Samples:
    seconds = 0.1 if session.quick else 1.0
    return {
        contender.name: [max(job.run("idle_share", seconds=seconds, waiting=waiting))]
        for contender, job in session.jobs(EVERYONE).items()
    }


def memory(session: Session, nbytes: int) -> Samples:
    session.close()
    samples = {}
    for contender in EVERYONE:
        if job := session.start(contender):
            with closing(job):
                samples[contender.name] = [max(job.run("extra_memory", nbytes=nbytes))]
    return samples


def torch_allreduce(session: Session) -> Samples:
    entries = [
        Entry(each.name, each, "collectives.allreduce", {"nbytes": 4})
        for each in TRAINERS["torch"]
        if each not in (OUR_DDP, DDP)
    ]
    return _compare(session, [entries], rounds=48)


def training(session: Session, framework: str, model: str) -> Samples:
    """Each contender's ranks train two copies of the model: one alone and one together."""
    jobs = session.jobs([*TRAINERS[framework], ROUNDEL])
    trainers = [each for each in TRAINERS[framework] if each in jobs]
    builder = f"{framework}_training.step"
    groups = []
    for each in trainers:
        group = [
            Entry(alone(each.name), each, builder, {"model": model, "together": False}),
            Entry(each.name, each, builder, {"model": model, "together": True}),
        ]
        nbytes = max(map(session.prepare, group))
        if model == "wide" and each.name == ROUNDEL.name:
            group.append(Entry(BARE, ROUNDEL, "collectives.allreduce", {"nbytes": nbytes}))
            session.prepare(group[-1])
        groups.append(group)

    samples = session.interleave(groups, rounds=30, block_seconds=0.08)
    for each in trainers:
        session.check_replicas(each)
    return samples


def tool(session: Session, builder: str, rounds: int) -> Samples:
    """A library's step on each back end of torch.distributed, and on the same ranks alone."""
    jobs = session.jobs(BACK_ENDS)
    groups = [
        [
            Entry(alone(each.name), each, builder, {"together": False}),
            Entry(each.name, each, builder, {"together": True}),
        ]
        for each in jobs
    ]
    for group in groups:
        for entry in group:
            session.prepare(entry)
    samples = session.interleave(groups, rounds, block_seconds=0.08)
    for each in jobs:
        session.check_replicas(each)
    return samples


def sharded(session: Session, model: str) -> Samples:
    """With AdamW. The ranks that train alone use its fused form, as do all that can."""
    trainer, with_ddp = TRAINERS["torch"][0], OUR_DDP
    jobs = session.jobs([trainer, with_ddp])
    ways = {alone(trainer.name): "alone", trainer.name: "together", SHARDED: "sharded"}
    entries = [
        Entry(label, trainer, "torch_training.adamw_step", {"model": model, "way": way})
        for label, way in ways.items()
    ]
    entries.append(
        Entry(ZERO, with_ddp, "torch_training.adamw_step", {"model": model, "way": "zero"})
    )
    for entry in entries:
        session.prepare(entry)
    samples = session.interleave([entries], rounds=30, block_seconds=0.08)
    for entry in entries:
        job = jobs[entry.contender]
        if (len(set(job.run("fingerprint", label=entry.label))) == 1) == (entry is entries[0]):
            raise BenchmarkError(f"the replicas of '{entry.label}' are not as they should be")
        samples[state_of(entry.label)] = [max(job.run("state_bytes", label=entry.label))]
    return samples


def timeline(session: Session, framework: str) -> Samples:
    """On the model with the shortest steps, in blocks that span many of the writer's turns."""
    trainer = TRAINERS[framework][0]
    session.jobs([trainer])
    options = {"framework": framework, "model": "deep"}
    entries = [
        Entry(label, trainer, "timeline.step", options | {"traced": label == TRACED})
        for label in (trainer.name, TRACED)
    ]
    for entry in entries:
        session.prepare(entry)
    return session.interleave([entries], rounds=40, block_seconds=0.25)


def replicas(session: Session, framework: str, model: str) -> Samples:
    """What the check adds to a step that computes nothing, beside the time of a real step.

    Two real steps differ by more than that from noise. A block spans many of the check's periods.
    """
    trainer = TRAINERS[framework][0]
    session.jobs([trainer])
    builders = f"{framework}_training"
    entries = [
        Entry(trainer.name, trainer, f"{builders}.step", {"model": model, "together": True}),
        Entry(CHECKED, trainer, f"{builders}.empty_step", {"model": model, "checked": True}),
        Entry(UNCHECKED, trainer, f"{builders}.empty_step", {"model": model, "checked": False}),
    ]
    for entry in entries:
        session.prepare(entry)
    return session.interleave([entries], rounds=12, block_seconds=0.2)


def recommender(session: Session) -> Samples:
    """Its contenders are whole programs, so it has a driver and tables of its own."""
    session.close()
    script = Path(__file__).resolve().parents[1] / "recommender" / "compare.py"
    flags = ["--rounds", str(session.rounds(usual=15))]
    if "torchrec" in session.peers:
        if (python := peers_folder() / "torchrec" / "bin" / "python").exists():
            flags += ["--torchrec", str(python)]
        else:
            session.results.skipped["TorchRec"] = "run `scripts/install-peers torchrec`"
    done = subprocess.run(
        [sys.executable, script, *flags],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=die_with_parent,
        check=False,
    )
    if done.returncode != 0:
        raise BenchmarkError(f"{script.name} ended with status {done.returncode}")
    session.results.sections["Recommender"] = done.stdout
    return {}


REPLICA_CASES = {
    f"replicas:{framework}-{model}": partial(replicas, framework=framework, model=model)
    for framework in FRAMEWORKS
    for model in MODELS
}
SHARDED_CASES = {
    f"sharded:{each}": partial(sharded, model=each) for each in ("wide", "transformer")
}
PING_PONG_CASES = {
    f"pingpong:{name}": partial(ping_pong, nbytes=n) for name, n in MESSAGE_SIZES.items()
}
TOOL_CASES = {
    "tools:trainer": partial(tool, builder="trainer.step", rounds=20),
    "tools:fsdp2": partial(tool, builder="torch_training.fsdp2_step", rounds=30),
}
CASES: dict[str, Callable[[Session], Samples]] = {
    **{f"allreduce:{name}": partial(allreduce, nbytes=n) for name, n in ALLREDUCE_SIZES.items()},
    "resnet50": resnet50,
    **{f"{name}:4MiB": partial(exchange, collective=name) for name in EXCHANGES},
    **PING_PONG_CASES,
    **{case: partial(grid_cell, collective=c, nbytes=n) for case, (c, n) in grid.CELLS.items()},
    "idle:sleeping": partial(idle, waiting=False),
    "idle:waiting": partial(idle, waiting=True),
    **{f"memory:{name}": partial(memory, nbytes=n) for name, n in MEMORY_SIZES.items()},
    "torch:allreduce": torch_allreduce,
    **{
        f"{framework}:{model}": partial(training, framework=framework, model=model)
        for framework in FRAMEWORKS
        for model in MODELS
    },
    **{f"timeline:{name}": partial(timeline, framework=name) for name in FRAMEWORKS},
    **SHARDED_CASES,
    **TOOL_CASES,
    **REPLICA_CASES,
    **hosts.CASES,
    "recommender": recommender,
}


def select(words: Sequence[str]) -> list[str]:
    """The cases that the words name: by full name, by either half of it, or by suite.

    Those on two hosts answer to their first half only, and to "wire" or "overlap".
    """

    def names(case: str) -> set[str]:
        family, _, detail = case.partition(":")
        if case in SUITES:
            return {case}
        if case in hosts.CASES:
            kind = "overlap" if detail in FRAMEWORKS else detail if detail == "wire" else case
            return {case, family, "hosts", kind}
        if family in ("timeline", "replicas", "sharded"):
            return {case, family, "training"}
        if case in TOOL_CASES:
            return {case, family, detail, "training"}
        if family in FRAMEWORKS:
            return {case, family, "training", *({detail} & set(MODELS))}
        return {case, family, detail or case, "collectives"}

    for word in words:
        if not any(word in names(case) for case in CASES):
            raise ValueError(f"no case matches '{word}'; the cases are {', '.join(CASES)}")
    return [case for case in CASES if names(case) & set(words)]
