"""`roundel benchmark`: the throughput and latency of the forward pass alone."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import roundel
from roundel.recipes import framework
from roundel.recipes.copies import require_same_images
from roundel.recipes.data.samples import Samples
from roundel.recipes.data.sources import DataOptions
from roundel.recipes.files import make_writable_folder, write_json
from roundel.recipes.inference.evaluate import read_samples
from roundel.recipes.inference.runner import load_runner, open_saved
from roundel.recipes.models import building
from roundel.recipes.models.network import ModelOptions, Network
from roundel.recipes.ranks import on_all, on_root, say
from roundel.recipes.scores import report_unreadable

_PERCENTILES = (50, 90, 99)
_MAX_DISTINCT_BATCHES = 8
_UNTRAINED_CLASSES = 1000


@dataclass(frozen=True)
class BenchmarkOptions:
    batch_size: int
    warmup: int
    iterations: int
    framework: str | None = None
    output_dir: Path | None = None


def benchmark_saved(model_dir: Path, data: DataOptions | None, options: BenchmarkOptions) -> None:
    saved = open_saved(model_dir, options.framework)
    samples = on_root(lambda: data and read_samples(data, saved.description, None))
    require_same_images(samples.inputs if samples else ())
    _measure(load_runner(saved).network, saved.description.model_name, samples, options)


def benchmark_named(model: ModelOptions, options: BenchmarkOptions) -> None:
    on_all(lambda: framework.choose(options.framework or framework.inherited()))
    source = building.identify(model, None)
    on_all(framework.load)
    _measure(building.build(source, model, _UNTRAINED_CLASSES), source.name, None, options)


def _measure(network: Network, name: str, samples: Any, options: BenchmarkOptions) -> None:
    if folder := options.output_dir:
        on_root(lambda: make_writable_folder(folder))
    forward = framework.forward_of(network.classifier())
    if samples is None:
        batches = [network.synthetic_batch(options.batch_size)]
    else:
        batches = _batches(network, samples, options)
    # Every batch is run before the clock starts, since each shape may need compiling.
    for step in range(options.warmup and max(options.warmup, len(batches))):
        forward(batches[step % len(batches)])

    roundel.barrier()
    times = [time.perf_counter()]
    for step in range(options.iterations):
        forward(batches[step % len(batches)])
        times.append(time.perf_counter())
    report = summarise(roundel.allgather_object(np.diff(times).tolist()), options.batch_size)

    say(f"Model: {name}\nBatch size: {options.batch_size} a rank")
    say(f"Inputs: {'synthetic' if samples is None else 'from the data'}, prepared beforehand")
    say(f"{'Rank':>5}{'Samples/s':>12}" + "".join(f"{f'p{each} ms':>11}" for each in _PERCENTILES))
    for row in (*report["per_rank"], report["total"]):
        latencies = "".join(f"{each:11.2f}" for each in row["latency_ms"].values())
        say(f"{row.get('rank', 'Total'):>5}{row['samples_per_second']:12.1f}{latencies}")
    if folder:
        on_root(lambda: write_json(folder / "benchmark.json", {"model_name": name, **report}))


def _batches(network: Network, samples: Samples, options: BenchmarkOptions) -> list[Any]:
    """The same on every rank, so that the ranks can be compared."""
    count = min(options.iterations, _MAX_DISTINCT_BATCHES, -(-len(samples) // options.batch_size))
    order = np.random.default_rng(0).permutation(len(samples))
    feed = network.feed(samples.inputs)
    loaded = [feed.load(each) for each in np.resize(order, (count, options.batch_size))]
    report_unreadable(sorted({line for each in loaded for line in each.failures.values()}))
    return [each.inputs for each in loaded]


def summarise(seconds: Sequence[Sequence[float]], batch_size: int) -> dict[str, Any]:
    """Takes each rank's time for each batch. The total is over the time of the slowest rank."""

    def figures(ranks: Sequence[Sequence[float]]) -> dict[str, Any]:
        batches = np.concatenate(ranks)
        return {
            "samples_per_second": len(batches) * batch_size / max(map(sum, ranks)),
            "latency_ms": {f"p{p}": 1000 * float(np.percentile(batches, p)) for p in _PERCENTILES},
        }

    return {
        "ranks": len(seconds),
        "batch_size": batch_size,
        "per_rank": [{"rank": rank, **figures([each])} for rank, each in enumerate(seconds)],
        "total": figures(seconds),
    }
