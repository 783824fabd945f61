"""Gives the contenders their turns."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from driver.contenders import Contender, Placement
from driver.jobs import BenchmarkError, Job, NotInstalledError
from driver.results import Results, alone
from namespaces import Cluster, UnavailableError

T = TypeVar("T")
Samples = dict[str, list[float]]

MIN_CALLS = 2
# Refilling the caches is a negligible part of a call that takes this long.
NEEDS_NO_WARM_UP_SECONDS = 0.05


@dataclass(frozen=True)
class Entry:
    """One series of a case: a contender, and the workload that `builder` makes on its ranks."""

    label: str
    contender: Contender
    builder: str
    options: dict[str, Any] = field(default_factory=dict)


def rotated(items: Sequence[T], steps: int) -> list[T]:
    return [items[(steps + index) % len(items)] for index in range(len(items))]


def turn_order(groups: Sequence[Sequence[T]], round_index: int) -> list[T]:
    """Rotates the groups, and the members inside each. A group's turns stay next to each other."""
    return [each for group in rotated(groups, round_index) for each in rotated(group, round_index)]


class Session:
    def __init__(self, ranks: int, peers: Sequence[str], rounds: int | None, quick: bool) -> None:
        self.results = Results()
        self.placement = Placement.of_launcher(ranks)
        self.quick = quick
        self.peers = peers
        self._rounds = rounds
        self._jobs: dict[Contender, Job] = {}
        self._missing: set[Contender] = set()
        self._cluster: Cluster | None = None
        self._hosts = ExitStack()

    def rounds(self, usual: int) -> int:
        return self._rounds or (3 if self.quick else usual)

    def cluster(self) -> Cluster:
        """Two hosts, which are made when first needed."""
        if self._cluster is None:
            self._cluster = self._hosts.enter_context(Cluster(2))
        return self._cluster

    def start(self, contender: Contender) -> Job | None:
        """New ranks that have not called `init`, or None if the contender is absent."""
        if contender in self._missing or (contender.peer and contender.peer not in self.peers):
            return None
        title = f"{contender.name} (`{contender.module}`)"
        try:
            if contender.mpi:
                title += f" on 2 hosts under {contender.mpi}"
                job = Job(contender, Placement.of_launcher(2 * contender.slots), self.cluster())
            else:
                job = Job(contender, self.placement)
        except (NotInstalledError, UnavailableError) as error:
            print(f"Skipping {title}: {error}", flush=True)
            self.results.skipped[title] = str(error)
            self._missing.add(contender)
            return None
        self.results.setup[title] = job.version
        return job

    def jobs(self, contenders: Sequence[Contender]) -> dict[Contender, Job]:
        """Ready ranks for those present. Ends all others, which may hold much memory."""
        for contender in self._jobs.keys() - contenders:
            self._jobs.pop(contender).close()
        for contender in contenders:
            if contender not in self._jobs and (job := self.start(contender)):
                self._jobs[contender] = job
                job.run("init")
        return {each: self._jobs[each] for each in contenders if each in self._jobs}

    def close(self) -> None:
        self._cluster = None
        with self._hosts.pop_all() as stack:
            while self._jobs:
                stack.callback(self._jobs.popitem()[1].close)

    def prepare(self, entry: Entry) -> int:
        """Builds the workload on running ranks, and returns the bytes that a call reduces."""
        sizes: list[int] = self._jobs[entry.contender].run(
            "prepare", label=entry.label, builder=entry.builder, options=entry.options
        )
        return sizes[0]

    def interleave(
        self, groups: Sequence[Sequence[Entry]], rounds: int, block_seconds: float
    ) -> Samples:
        """Times a block of each prepared entry a round. A block takes its slowest rank's time."""

        def block(entry: Entry, expected: float) -> float:
            calls = max(MIN_CALLS, round(block_seconds / expected))
            untimed = 0 if expected > NEEDS_NO_WARM_UP_SECONDS else max(1, calls // 4)
            job = self._jobs[entry.contender]
            return float(max(job.run("block", label=entry.label, calls=calls, untimed=untimed)))

        # Two blocks for each estimate, because the first has few calls, and cold ones.
        expected = {
            entry.label: block(entry, block(entry, math.inf)) for group in groups for entry in group
        }
        samples: Samples = {label: [] for label in expected}
        for index in range(self.rounds(rounds)):
            for entry in turn_order(groups, index):
                samples[entry.label].append(block(entry, expected[entry.label]))
        return samples

    def check_replicas(self, trainer: Contender) -> None:
        """Its ranks started from the same weights, and saw different data."""
        job = self._jobs[trainer]
        if len(set(job.run("fingerprint", label=trainer.name))) != 1:
            raise BenchmarkError(f"{trainer.name}'s replicas differ after training together")
        if len(set(job.run("fingerprint", label=alone(trainer.name)))) == 1:
            raise BenchmarkError(f"{trainer.name}'s replicas are the same after training alone")

    def release(self) -> None:
        for job in self._jobs.values():
            job.run("release")
