"""The figures that Roundel aims for with 2 ranks, and whether a run reached them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from driver import grid
from driver.cases import (
    ALLREDUCE_SIZES,
    DDP,
    EXCHANGES,
    MEMORY_SIZES,
    OUR_DDP,
    PING_PONG_CASES,
    REPLICA_CASES,
    TOOL_CASES,
)
from driver.contenders import (
    BACK_END,
    GLOO,
    HOROVOD,
    MPI_FLAVOURS,
    OPEN_MPI,
    ROUNDEL,
    STAGING,
    Contender,
)
from driver.hosts import FP16, FRAMEWORKS, MIB, ONE_RANK, RAW, TWO_RANKS
from driver.results import (
    BARE,
    CHECKED,
    FLAT,
    LOCAL_ADD,
    SHARDED,
    TRACED,
    UNCHECKED,
    Estimate,
    Results,
    alone,
)

Relation = Literal["at least", "at most", "under"]
Unit = Literal["times", "plain", "share", "bytes"]

_HOLDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Target:
    case: str
    quantity: str
    relation: Relation
    bound: float
    unit: Unit
    measure: Callable[[Results], Estimate | None]
    #: Its name in the report, if it sums up several cases, of which `case` runs last.
    title: str | None = None

    def verdict(self, results: Results) -> str:
        measured = self.measure(results)
        if measured is None:
            return "not measured"
        return "met" if _HOLDS[self.relation](measured.median, self.bound) else "missed"


def _faster(case: str, peer: Contender, bound: float, ours: Contender = ROUNDEL) -> Target:
    manner = {STAGING: ", only staging", BACK_END: ", in torch.distributed"}.get(ours, "")
    quantity = f"Speed against {peer.name}{manner}"
    return Target(
        case, quantity, "at least", bound, "times", lambda r: r.ratio(case, peer.name, ours.name)
    )


def _within(case: str, quantity: str, label: str, bound: float, less: str | None = None) -> Target:
    return Target(
        case,
        quantity,
        "at most",
        bound,
        "times",
        lambda r: r.ratio(case, ROUNDEL.name, label, less),
    )


def _cost(case: str, quantity: str, relation: Relation, bound: float, unit: Unit) -> Target:
    return Target(case, quantity, relation, bound, unit, lambda r: r.value(case, ROUNDEL.name))


def _efficient(case: str, bound: float) -> Target:
    return Target(
        case, "Efficiency", "at least", bound, "plain", lambda r: r.efficiency(case, ROUNDEL.name)
    )


def _gains_by_sharding(case: str, bound: float) -> Target:
    def measure(results: Results) -> Estimate | None:
        return results.ratio(case, alone(ROUNDEL.name), SHARDED)

    return Target(case, "Efficiency with a sharded optimizer", "at least", bound, "plain", measure)


def _over_the_grid(quantity: str, index: int, bound: float) -> Target:
    def measure(results: Results) -> Estimate | None:
        summary = grid.summary(results)
        return Estimate.of([summary[index]]) if summary else None

    return Target(list(grid.CELLS)[-1], quantity, "at least", bound, "times", measure, "grid")


def _cheap_to_trace(case: str) -> Target:
    quantity = "A step with the timeline against one without"
    return Target(
        case, quantity, "under", 1.02, "plain", lambda r: r.ratio(case, TRACED, ROUNDEL.name)
    )


def _cheap_to_check(case: str) -> Target:
    def measure(results: Results) -> Estimate | None:
        return results.ratio(case, CHECKED, ROUNDEL.name, less=UNCHECKED)

    return Target(case, "The check of replicas, in a step", "under", 0.01, "share", measure)


def _adds_little(case: str) -> Target:
    def measure(results: Results) -> Estimate | None:
        return results.added_time(case, BACK_END.name, GLOO.name)

    return Target(case, "Added time against that on Gloo", "at most", 1 / 3, "times", measure)


def _across_hosts(flavour: str) -> list[Target]:
    def wire(quantity: str, top: str, bottom: str, bound: float) -> Target:
        case = f"{flavour}:wire"
        return Target(
            case, quantity, "at most", bound, "times", lambda r: r.ratio(case, top, bottom)
        )

    def hides(case: str) -> Target:
        quantity = "Communication hidden"
        return Target(
            case, quantity, "at least", 0.5, "share", lambda r: r.hidden(case, ROUNDEL.name)
        )

    return [
        _within(f"{flavour}:4B", "Time against raw MPI", RAW, 2.5),
        *(
            _within(f"{flavour}:{size}", "Time against raw MPI", RAW, 1.15)
            for size in ("16KiB", "4MiB")
        ),
        _within(f"{flavour}:100MiB", "Time against raw MPI", RAW, 1.1),
        # Equal and half, but for TCP's acknowledgements, whose number varies.
        wire("Bytes with 2 ranks a host against 1", TWO_RANKS, ONE_RANK, 1.02),
        wire("Bytes with fp16 against fp32", FP16, TWO_RANKS, 0.51),
        *(hides(f"{flavour}:{framework}") for framework in FRAMEWORKS),
    ]


TARGETS = [
    _faster("allreduce:4B", HOROVOD, 100),
    _within("allreduce:4B", "Time against Open MPI", OPEN_MPI.name, 2),
    _faster("allreduce:256KiB", OPEN_MPI, 1.5),
    _faster("allreduce:256KiB", OPEN_MPI, 1.2, STAGING),
    _faster("allreduce:4MiB", OPEN_MPI, 1.5),
    _faster("allreduce:4MiB", OPEN_MPI, 1.2, STAGING),
    _faster("allreduce:100MiB", OPEN_MPI, 2),
    _faster("allreduce:100MiB", HOROVOD, 6),
    _within("allreduce:100MiB", "Time against a local `a += b`", LOCAL_ADD, 1.15),
    *(_faster(f"allreduce:{size}", GLOO, 3, BACK_END) for size in ALLREDUCE_SIZES),
    _within("resnet50", "Time against one flat tensor", FLAT, 1.15),
    *(_faster(f"{name}:4MiB", OPEN_MPI, 1) for name in EXCHANGES),
    _over_the_grid("Speed against the faster MPI, in the grid's worst cell", 0, 0.9),
    _over_the_grid("The geometric mean of that over the grid", 1, 1.3),
    _cost("idle:sleeping", "Share of a core", "under", 0.01, "share"),
    _cost("idle:waiting", "Share of a core", "under", 0.01, "share"),
    *(
        _cost(f"memory:{size}", "Extra memory a rank", "at most", 32 * MIB, "bytes")
        for size in MEMORY_SIZES
    ),
    _faster("torch:allreduce", HOROVOD, 100),
    _efficient("torch:conv", 0.97),
    _efficient("torch:wide", 0.93),
    _efficient("torch:deep", 0.93),
    Target(
        "torch:wide",
        "DDP's added time against that on Gloo",
        "at most",
        0.5,
        "times",
        lambda r: r.added_time("torch:wide", OUR_DDP.name, DDP.name),
    ),
    _gains_by_sharding("sharded:wide", 1.05),
    _gains_by_sharding("sharded:transformer", 1.0),
    _efficient("tensorflow:conv", 0.98),
    _efficient("tensorflow:wide", 0.96),
    _efficient("tensorflow:deep", 0.93),
    *(
        _within(
            f"{name}:wide", "Added time against a bare allreduce", BARE, 1.3, alone(ROUNDEL.name)
        )
        for name in FRAMEWORKS
    ),
    *(_cheap_to_trace(f"timeline:{name}") for name in FRAMEWORKS),
    *map(_cheap_to_check, REPLICA_CASES),
    *(target for flavour in MPI_FLAVOURS for target in _across_hosts(flavour)),
    *(_faster(case, GLOO, 3, BACK_END) for case in PING_PONG_CASES),
    *map(_adds_little, TOOL_CASES),
]
