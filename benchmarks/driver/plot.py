"""The results as one picture, with a panel for each kind of case that ran."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from driver import grid
from driver.cases import ALLREDUCE_SIZES, DDP, EVERYONE, MODELS, OUR_DDP, TRAINERS
from driver.contenders import BACK_END, GLOO, HOROVOD, OPEN_MPI, ROUNDEL, STAGING
from driver.report import figure
from driver.results import LOCAL_ADD, Estimate, Results

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = {
    ROUNDEL.name: "#0072b2",
    STAGING.name: "#56b4e9",
    OPEN_MPI.name: "#e69f00",
    HOROVOD.name: "#cc79a7",
    BACK_END.name: "#d55e00",
    OUR_DDP.name: "#d55e00",
    GLOO.name: "#009e73",
    DDP.name: "#009e73",
    LOCAL_ADD: "#777777",
    **dict(zip(grid.SIZES, ["#b3d7ee", "#56b4e9", "#0072b2", "#003f63"], strict=True)),
}

Measure = Callable[[str, str], Estimate | None]


def _allreduce(axes: Axes, measure: Measure) -> None:
    for label in [*(each.name for each in EVERYONE), BACK_END.name, LOCAL_ADD]:
        points = {
            nbytes: estimate
            for name, nbytes in ALLREDUCE_SIZES.items()
            if (estimate := measure(f"allreduce:{name}", label))
        }
        if not points:
            continue
        sizes, values = list(points), points.values()
        axes.plot(
            sizes,
            [each.median for each in values],
            ".:" if label == LOCAL_ADD else ".-",
            color=COLORS[label],
            label=label,
            linewidth=2.4 if label == ROUNDEL.name else 1.4,
            zorder=3 if label == ROUNDEL.name else 2,
        )
        lows, highs = [each.low for each in values], [each.high for each in values]
        axes.fill_between(sizes, lows, highs, color=COLORS[label], alpha=0.15, linewidth=0)
    axes.set(xscale="log", yscale="log")
    ticks = {"4 B": 4, "1 KiB": 2**10, "16 KiB": 2**14, "256 KiB": 2**18, "4 MiB": 2**22}
    axes.set_xticks([*ticks.values(), 100 * 2**20], [*ticks, "100 MiB"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())


def _time_a_call(axes: Axes, results: Results) -> None:
    _allreduce(axes, results.value)
    axes.yaxis.set_major_formatter(
        lambda s, _: f"{s * 1e6:g} µs" if s < 9e-4 else f"{s * 1e3:g} ms"
    )
    axes.set_title("Allreduce: time a call (lower is better)", loc="left")
    axes.legend(frameon=False, fontsize=9, loc="lower right")


def _bars(
    axes: Axes, cases: Mapping[str, str], labels: Sequence[str], measure: Measure, title: str
) -> None:
    """A cluster for each case, named by the mapping. The whiskers are the quartiles."""
    labels = [label for label in labels if any(measure(case, label) for case in cases)]
    cases = {case: name for case, name in cases.items() if any(measure(case, x) for x in labels)}
    for position, label in enumerate(labels):
        width = 0.84 / len(labels)
        bars = {
            index - 0.42 + (position + 0.5) * width: estimate
            for index, case in enumerate(cases)
            if (estimate := measure(case, label))
        }
        values = bars.values()
        drawn = axes.bar(
            list(bars),
            [each.median for each in values],
            width * 0.92,
            yerr=[[e.median - e.low for e in values], [e.high - e.median for e in values]],
            color=COLORS[label],
            error_kw={"ecolor": "#444444", "linewidth": 0.8},
            label=label,
        )
        texts = [figure(each.median) for each in values]
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.bar_label(drawn, texts, fontsize=6.5, padding=2, bbox=backing)
    axes.set_xticks(range(len(cases)), list(cases.values()))
    axes.set_title(title, loc="left")
    axes.axhline(1, color="#444444", linewidth=0.8, zorder=0.8)
    axes.margins(y=0.22)
    if labels:
        axes.legend(
            frameon=False,
            fontsize=9,
            ncols=4 if len(labels) == 4 and labels[0] in grid.SIZES else 3,
            loc="upper left",
        )


def _against_mpi(axes: Axes, results: Results) -> None:
    _bars(
        axes,
        {each: each for each in grid.COLLECTIVES},
        list(grid.SIZES),
        lambda collective, size: grid.lead(results, grid.case_of(collective, size)),
        "Speed, with the faster of Open MPI and Intel MPI as 1 (higher is better)",
    )


def _efficiency(axes: Axes, results: Results, framework: str, title: str) -> None:
    _bars(
        axes,
        {f"{framework}:{model}": model for model in MODELS},
        [each.name for each in TRAINERS[framework]],
        results.efficiency,
        f"{title}: training efficiency (higher is better)",
    )


def draw(results: Results, path: Path) -> None:
    """Writes the picture, or removes a stale one if no case that it shows has run."""
    candidates: list[tuple[Callable[[Axes, Results], None], list[str]]] = [
        (_time_a_call, [f"allreduce:{name}" for name in ALLREDUCE_SIZES]),
        (_against_mpi, list(grid.CELLS)),
        *(
            (partial(_efficiency, framework=name, title=title), [f"{name}:{m}" for m in MODELS])
            for name, title in (("torch", "PyTorch"), ("tensorflow", "TensorFlow"))
        ),
    ]
    panels = [panel for panel, cases in candidates if any(map(results.samples.get, cases))]
    if not panels:
        path.unlink(missing_ok=True)
        return
    columns, rows = min(2, len(panels)), (len(panels) + 1) // 2
    picture = Figure(figsize=(7 * columns, 4.4 * rows + 0.3), layout="constrained")
    for index, panel in enumerate(panels):
        axes = picture.add_subplot(rows, columns, index + 1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
        axes.set_axisbelow(True)
        panel(axes, results)
    caption = (
        f"{results.setup['Ranks']} ranks on {results.setup['Machine']}. Medians and quartiles."
    )
    picture.supxlabel(caption, fontsize=9, color="#555555")
    picture.savefig(path, dpi=130)
