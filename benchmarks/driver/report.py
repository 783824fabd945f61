"""The results as Markdown."""

from collections.abc import Callable, Sequence

from driver import grid, hosts
from driver.cases import (
    BACK_ENDS,
    CASES,
    EVERYONE,
    MODELS,
    PING_PONG_CASES,
    REPLICA_CASES,
    SHARDED_CASES,
    TOOL_CASES,
    TRAINERS,
)
from driver.contenders import BACK_END, GLOO, ROUNDEL, STAGING, Contender
from driver.hosts import FRAMEWORKS, MIB
from driver.results import (
    BARE,
    CHECKED,
    FLAT,
    LOCAL_ADD,
    SHARDED,
    TRACED,
    UNCHECKED,
    ZERO,
    Estimate,
    Results,
    alone,
    state_of,
)
from driver.targets import TARGETS

ABSENT = "-"
TRAINING_CASES = [f"{framework}:{model}" for framework in FRAMEWORKS for model in MODELS]


def figure(value: float) -> str:
    """Three significant digits, without an exponent."""
    rounded = abs(float(f"{value:.3g}"))
    return f"{value:,.{0 if rounded >= 100 else 1 if rounded >= 10 else 2}f}"


def duration(seconds: float) -> str:
    return f"{figure(seconds * 1e6)} µs" if seconds < 0.9995e-3 else f"{figure(seconds * 1e3)} ms"


UNITS: dict[str, Callable[[float], str]] = {
    "seconds": duration,
    "times": lambda value: f"{figure(value)}\N{MULTIPLICATION SIGN}",
    "plain": lambda value: f"{value:.3f}",
    "share": lambda value: f"{figure(100 * value)} %",
    "bytes": lambda value: f"{figure(value / MIB)} MiB",
}


def _median(estimate: Estimate | None, unit: str) -> str:
    return UNITS[unit](estimate.median) if estimate else ABSENT


def _with_spread(estimate: Estimate | None, unit: str) -> str:
    if estimate is None or estimate.low == estimate.high:
        return _median(estimate, unit)

    def number(value: float) -> str:
        return (
            UNITS[unit](value)
            if unit == "plain"
            else figure(value * (100 if unit == "share" else 1))
        )

    return f"{_median(estimate, unit)} ({number(estimate.low)} to {number(estimate.high)})"


def _table(title: str, note: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Leaves out the rows and columns that are empty, and pads the rest to read well as text."""
    rows = [row for row in rows if set(row[1:]) != {ABSENT}]
    if not rows:
        return ""
    columns = [each for each in zip(header, *rows, strict=True) if set(each[1:]) != {ABSENT}]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = [f"| {' | '.join(row)} |" for row in zip(*padded, strict=True)]
    lines.insert(1, f"|{'|'.join('-' * (len(column[0]) + 2) for column in padded)}|")
    return "\n".join([f"## {title}", "", note, "", *lines])


def _grid(
    title: str,
    note: str,
    cases: Sequence[str],
    labels: Sequence[str],
    cell: Callable[[str, str], str],
) -> str:
    rows = [[case, *(cell(case, label) for label in labels)] for case in cases]
    return _table(title, note, ["Case", *labels], rows)


def _targets(results: Results) -> str:
    rows = [
        [
            target.title or target.case,
            target.quantity,
            f"{target.relation} {UNITS[target.unit](target.bound)}",
            _with_spread(target.measure(results), target.unit),
            target.verdict(results),
        ]
        for target in TARGETS
        if target.case in results.samples
    ]
    header = ["Case", "Quantity", "Target", "Measured", "Verdict"]
    return _table("Targets", "The targets are for 2 ranks, and judge the median.", header, rows)


def _across_hosts(results: Results) -> list[str]:
    ours = ROUNDEL.name

    def times(case: str, *labels: str) -> list[str]:
        return [case, *(_median(results.value(case, label), "seconds") for label in labels)]

    def named(*details: str) -> list[str]:
        return [case for case in hosts.CASES if case.partition(":")[2] in details]

    return [
        _table(
            "Allreduce between two hosts",
            "One rank in each of two network namespaces. Raw MPI is mpi4py on the same library.",
            ["Case", ours, hosts.RAW, "Time against raw MPI's"],
            [
                [
                    *times(case, ours, hosts.RAW),
                    _with_spread(results.ratio(case, ours, hosts.RAW), "times"),
                ]
                for case in named(*hosts.SIZES)
            ],
        ),
        _grid(
            "Bytes on the wire",
            f"What a host's interface sends in an allreduce of {hosts.WIRE_BYTES // MIB} MiB.",
            named("wire"),
            [hosts.ONE_RANK, hosts.TWO_RANKS, hosts.FP16],
            lambda case, label: _median(results.value(case, label), "bytes"),
        ),
        _table(
            "Overlap with the backward pass",
            f"A step of the model `tall` at {hosts.SHAPED_BITS_PER_SECOND / 1e9:g} Gbit/s. "
            "Hidden is the share of the bare allreduce that does not add to the step.",
            ["Case", alone(ours), BARE, ours, "Hidden"],
            [
                [
                    *times(case, alone(ours), BARE, ours),
                    _with_spread(results.hidden(case, ours), "share"),
                ]
                for case in named(*FRAMEWORKS)
            ],
        ),
    ]


def _against_mpi(results: Results) -> list[str]:
    def leads(ours: Contender) -> str:
        note = "Roundel allocates its outputs, and MPI is given them. Broadcasts are in place."
        if summary := grid.summary(results, ours):
            note += f" The lowest is {figure(summary[0])}, the geometric mean {figure(summary[1])}."
        return _grid(
            f"{ours.name}: speed against the faster MPI",
            note,
            grid.COLLECTIVES,
            list(grid.SIZES),
            lambda *cell: _with_spread(grid.lead(results, grid.case_of(*cell), ours), "times"),
        )

    times = _grid(
        "Time a call in that grid",
        "Medians.",
        list(grid.CELLS),
        [each.name for each in grid.CONTENDERS],
        lambda case, label: _median(results.value(case, label), "seconds"),
    )
    return [leads(ROUNDEL), leads(STAGING), times]


def _sharded(results: Results) -> str:
    baseline = alone(ROUNDEL.name)
    rows = [
        [
            f"{case}, {label}",
            _median(results.value(case, label), "seconds"),
            _with_spread(results.ratio(case, baseline, label), "plain"),
            _median(results.value(case, state_of(label)), "bytes"),
        ]
        for case in SHARDED_CASES
        for label in (baseline, ROUNDEL.name, SHARDED, ZERO)
    ]
    header = ["Case", "A step", "Efficiency", "State on a rank"]
    return _table("Sharded optimizers", "AdamW, against its fused form alone.", header, rows)


def _against_gloo(results: Results) -> list[str]:
    ours, names = BACK_END.name, [each.name for each in BACK_ENDS]
    steps = [label for name in names for label in (alone(name), name)]

    def row(case: str, labels: Sequence[str], ratio: Estimate | None) -> list[str]:
        times = (_median(results.value(case, label), "seconds") for label in labels)
        return [case, *times, _with_spread(ratio, "times")]

    return [
        _table(
            "Send and receive",
            "A round trip, by `dist.send` and `dist.recv`.",
            ["Case", *names, "Speed against Gloo"],
            [row(case, names, results.ratio(case, GLOO.name, ours)) for case in PING_PONG_CASES],
        ),
        _table(
            "Hugging Face's Trainer and FSDP2",
            "A step. What it adds to one alone includes PyTorch's own copying, on either back end.",
            ["Case", *steps, "Added time against that on Gloo"],
            [row(case, steps, results.added_time(case, ours, GLOO.name)) for case in TOOL_CASES],
        ),
    ]


def markdown(results: Results) -> str:
    idle = [case for case in CASES if case.startswith("idle:")]
    memory = [case for case in CASES if case.startswith("memory:")]
    others = [*idle, *memory, *TRAINING_CASES, *REPLICA_CASES, *hosts.CASES]
    others += [*grid.CELLS, *SHARDED_CASES, *PING_PONG_CASES, *TOOL_CASES]
    calls = [case for case in CASES if case not in others]
    contenders = [each.name for each in EVERYONE]
    trainers = [each.name for each in TRAINERS["torch"]]
    series = [*contenders, BACK_END.name, LOCAL_ADD, FLAT, TRACED]

    def medians(unit: str) -> Callable[[str, str], str]:
        return lambda case, label: _median(results.value(case, label), unit)

    facts = [f"- {name}: {value}" for name, value in results.setup.items()]
    facts += [f"- Skipped {name}: {reason}" for name, reason in results.skipped.items()]
    sections = [
        "# Benchmark results",
        "\n".join(facts),
        "A ratio is the median of the rounds' ratios, with their quartiles in brackets.",
        _targets(results),
        _grid(
            "Time a call",
            "Medians, on fp32. Open MPI and torch.distributed reduce ResNet-50's tensors singly.",
            calls,
            series,
            medians("seconds"),
        ),
        _grid(
            "Time against Roundel's",
            "Above 1, Roundel is faster.",
            calls,
            series[1:],
            lambda case, label: _with_spread(results.ratio(case, label, ROUNDEL.name), "times"),
        ),
        *_against_mpi(results),
        _grid(
            "CPU of an idle rank",
            "As a share of a core: while all ranks sleep, and while one is late for an allreduce.",
            idle,
            contenders,
            medians("share"),
        ),
        _grid(
            "Extra memory a rank",
            "Peak resident size in an allreduce, shared pages included, less that before `init`.",
            memory,
            contenders,
            medians("bytes"),
        ),
        _grid(
            "Training efficiency",
            "The step time of ranks that train alone, over that of the same ranks together.",
            TRAINING_CASES,
            trainers,
            lambda case, name: _with_spread(results.efficiency(case, name), "plain"),
        ),
        _grid(
            "Time a training step",
            "Medians. Each contender runs on the framework version listed at the top.",
            TRAINING_CASES,
            [*(label for name in trainers for label in (alone(name), name)), BARE],
            medians("seconds"),
        ),
        _sharded(results),
        *_against_gloo(results),
        _grid(
            "The check of replicas",
            "Medians. An empty step reduces one number; the check is of the whole model.",
            list(REPLICA_CASES),
            [ROUNDEL.name, CHECKED, UNCHECKED],
            medians("seconds"),
        ),
        *_across_hosts(results),
        *(f"## {title}\n\n{text.strip()}" for title, text in results.sections.items()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
