"""What holds for the layer of both frameworks."""

import contextlib
import gc
import importlib
import io
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import roundel
from harness import ROOT
from roundel.sharded_tables import DistEmbeddingStrategy
from tests.python.embedding import kit


@pytest.fixture(
    params=[
        "torch",
        "keras",
        "torch by ops",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("keras2", "keras by ops")),
    ]
)
def run(request):
    """Calls a function on three ranks, with the module that stands for the framework."""
    flavor, _, by_ops = request.param.partition(" ")
    job, name = request.getfixturevalue(f"{flavor}_job"), flavor.rstrip("2")

    def on_rank(function):
        framework = importlib.import_module(f"tests.python.embedding.with_{name}")
        with framework.as_on_a_gpu() if by_ops else contextlib.nullcontext():
            return function(framework)

    return lambda function: job.run(on_rank, function)


def shaped(*sizes):
    return [SimpleNamespace(input_dim=size // 10, output_dim=10) for size in sizes]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("basic", [[0, 2, 4], [1, 3]]),
        ("memory_balanced", [[4, 0, 2], [1, 3]]),
        ("memory_optimized", [[4, 2], [1, 3, 0]]),
    ],
)
def test_the_planner_needs_no_job(strategy, expected):
    assert DistEmbeddingStrategy(shaped(10, 40, 20, 30, 50), 2, strategy).input_ids_list == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"embeddings": []}, "at least one table"),
        ({"embeddings": ["table"]}, "a str, not an embedding layer"),
        ({"embeddings": shaped(10 * 2**31)}, "rows must be 1 to 2147483647"),
        ({"world_size": 0}, "world_size must be a whole number from 1"),
        ({"strategy": "best"}, "not 'best'"),
        ({"input_table_map": [0, 2]}, r"input_table_map\[1\] is 2"),
        ({"input_table_map": [-1]}, "not -1"),
        ({"row_slice_threshold": 2.5}, "row_slice_threshold must be a whole number"),
        ({"gpu_embedding_size": "all"}, "gpu_embedding_size must be a whole number"),
    ],
)
def test_the_planner_names_a_bad_argument(arguments, message):
    with pytest.raises(roundel.UsageError, match=message):
        DistEmbeddingStrategy(**{"embeddings": shaped(10, 20), "world_size": 2} | arguments)


@pytest.mark.parametrize("slicing", kit.SLICINGS)
def test_training_equals_the_unsharded_model(run, slicing):
    def check(framework):
        options = [{"strategy": each, **kit.SLICINGS[slicing]} for each in kit.STRATEGIES]
        return kit.on_every_rank_count(
            lambda: [kit.check_training(framework, each) for each in options]
        )

    held = np.array(run(check))  # By rank, job, strategy and table.
    sizes = np.array([rows * width for rows, width, _ in kit.TABLES])
    replicated = sizes <= kit.SLICINGS[slicing].get("data_parallel_threshold", 0)
    for ranks in (held[:, 0], held[:2, 1], held[2:, 1]):
        assert (ranks.sum(0) == sizes * np.where(replicated, len(ranks), 1)).all()
    if slicing in ("columns", "rows"):
        assert (held[:, 0, :, :4] < sizes[:4]).all()


@pytest.mark.parametrize("samples", [2, 7])
def test_ranks_may_have_unequal_batches_or_none(run, samples):
    run(lambda framework: kit.check_training(framework, kit.SLICINGS["mixed"], samples))


@pytest.mark.parametrize("dp_input", [True, False])
def test_a_rank_that_owns_nothing_still_returns_its_gradients(run, dp_input):
    def check(framework):
        layer = framework.dmp.DistributedEmbedding([framework.table(20, 1)], dp_input=dp_input)
        layer.set_weights([np.zeros((20, 1))])
        rank = roundel.rank()
        framework.descend(layer, [[rank]] if dp_input else [[0, 1, 2]] if rank == 0 else [])
        return framework.held_by(layer), layer.get_weights()

    (first, (table,)), *others = run(check)
    assert (first, others) == ([20], [([0], [])] * 2)
    kit.assert_close([table[:4, 0]], [[-1 / 3, -1 / 3, -1 / 3, 0]])


def test_weights_load_on_other_rank_counts(run, tmp_path):
    paths = [tmp_path / f"{table}.npy" for table in range(len(kit.TABLES))]
    inputs = [kit.Input(table, (2,)) for table in range(len(kit.TABLES))]
    ids = [np.array([[0, rows - 1]]) for rows, *_ in kit.TABLES]

    def check(framework):
        layer = kit.layer_of(framework, inputs, **kit.SLICINGS["mixed"])
        layer.set_weights(layer.get_weights())  # Makes the replicas equal.
        for path, table in zip(paths, layer.get_weights(), strict=False):
            np.save(path, table)
        before = framework.call(layer, ids)
        with kit.as_two_ranks_and_one():
            with pytest.raises(roundel.UsageError, match=r"holds the shards of rank \d of 3"):
                layer.get_weights()
            for slicing in ("columns", "rows", "replicas"):
                other = kit.layer_of(framework, inputs, **kit.SLICINGS[slicing])
                other.set_weights(paths if roundel.rank() == 0 else None, chunk=9, use_lock=True)
                kit.assert_close(framework.call(other, ids), before)
                for path, table in zip(paths, other.get_weights(all_ranks=True), strict=True):
                    np.testing.assert_array_equal(table, np.load(path))

    run(check)


def test_initial_values_do_not_depend_on_the_plan(run):
    def check(framework):
        def draw(**options):
            framework.seed(3)
            tables = [framework.table(500, 8, combiner) for combiner in ("sum", None)]
            return framework.dmp.DistributedEmbedding(tables, **options).get_weights(all_ranks=True)

        return [draw(**kit.SLICINGS[name]) for name in ("whole", "columns", "rows", "replicas")]

    drawn = np.array(run(check))
    assert (drawn == drawn[0, 0]).all()
    assert len(np.unique(drawn)) > 7900
    assert np.quantile(drawn, [0, 0.25, 1]) == pytest.approx([-0.05, -0.025, 0.05], abs=2e-3)


def test_no_rank_allocates_a_table_of_another(run):
    rows, width = 3 << 18, 64

    def measure(framework):
        def build(rows):
            tables = [framework.table(each, width) for each in (20, rows, 20)]
            layer = framework.dmp.DistributedEmbedding(tables)
            framework.descend(layer, [[1], [rows - 1], [1]])
            return layer

        def peak():
            return (
                int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
            )

        build(20)  # The framework loads what it needs.
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of earlier tests.
        resident = peak()
        layer = build(rows)
        in_training = peak() - resident
        layer.set_weights(layer.get_weights())
        return in_training, peak() - resident

    tables = np.array(run(measure)) / (4 * rows * width)
    assert (tables > 0.5).tolist() == [[False, True], [True, True], [False, False]], tables


def test_one_ranks_bad_ids_raise_on_all_and_the_job_goes_on(run):
    def check(framework):
        dmp, good = framework.dmp, [[[1, 2]], [3]]
        layer = dmp.DistributedEmbedding([framework.table(9, 2, "sum"), framework.table(4, 2)])
        before = framework.call(layer, good)
        for ids, message in [
            ([[[1, 9]], [3]], "input 0 has the id 9, but table 0 has the rows 0 to 8"),
            ([[[1, 2]], [-1]], "input 1 has the id -1"),
            ([[[1, 2]], [2**32]], "input 1 has the id 4294967296"),
            ([[1, 2], [3]], "at least 2 axes"),
            (good[:1], r"the inputs \[0, 1\]; got 1"),
        ]:
            is_wrong = roundel.rank() == 1
            error = roundel.UsageError if is_wrong else roundel.MismatchError
            with pytest.raises(error, match=message):
                framework.call(layer, ids if is_wrong else good)
        if roundel.rank() > 0:
            with pytest.raises(roundel.MismatchError, match="join"):
                framework.call(layer, good)
        roundel.join()
        kit.assert_close(framework.call(layer, good), before)

        unlike = dmp.DistributedEmbedding([framework.table(9 + roundel.rank() // 2, 4)])
        for use in (lambda: framework.call(unlike, [[1]]), unlike.get_weights):
            with pytest.raises(roundel.MismatchError, match=r"ranks 0 and 2 .*differ"):
                use()

        with pytest.warns(UserWarning, match="row_slice_threshold has no effect"):
            owners = dmp.DistributedEmbedding([framework.table(9, 4)], "basic", 1, 1, False)
        for ids, message in [
            ([1] * 4, "a multiple of the 3 ranks, but it has 4"),
            ([1] * (3 + 3 * roundel.rank()), "one has 9 samples and another 3"),
            ([[1, 2]] * 3, "or one id a sample"),
        ]:
            with pytest.raises((roundel.UsageError, roundel.MismatchError), match=message):
                framework.call(owners, [ids])
        assert framework.call(owners, [[[1]] * 6])[0].shape == (2, 4)

    run(check)


def test_bad_weights_raise_on_all_and_change_nothing(run, tmp_path):
    (tmp_path / "text.npy").write_text("no array")
    np.save(tmp_path / "objects.npy", np.full((4, 2), None))

    def check(framework):
        layer = framework.dmp.DistributedEmbedding([framework.table(4, 2) for _ in range(2)])
        before, zeros = layer.get_weights(all_ranks=True), np.zeros((4, 2))
        for second, message in [
            ([], "a list of 2"),
            ([zeros.T], r"weights\[1\] must hold numbers in the shape \(4, 2\)"),
            ([zeros.astype(str)], "must hold numbers"),
            *(([tmp_path / f"{name}.npy"], "cannot read") for name in ("text", "objects", "none")),
        ]:
            with pytest.raises(roundel.UsageError, match=message):
                layer.set_weights([zeros, *second])
        with pytest.raises(roundel.UsageError, match="on rank 2, chunk must be"):
            layer.set_weights([zeros, zeros], chunk=2 - roundel.rank())
        with pytest.raises(roundel.MismatchError, match="all_ranks=True"):
            layer.get_weights(all_ranks=roundel.rank() == 1)
        np.testing.assert_array_equal(layer.get_weights(all_ranks=True), before)

    run(check)


def test_integer_lookup_numbers_keys_as_they_come(run):
    def check(framework):
        lookup = framework.dmp.IntegerLookup(3)
        batches = np.array([[[2**40, -1], [-1, 2**40]], [[7, 8], [-1, 7]]])
        indices = framework.call(lambda each: [*map(lookup, each)], batches)
        return np.array(indices).tolist(), lookup.get_vocabulary()

    assert run(check)[0] == ([[[1, 2], [2, 1]], [[3, 0], [2, 3]]], [-1, 2**40, -1, 7])


def numbers_of(framework, lookup, keys):
    return framework.call(lambda each: [*map(lookup, each)], [np.array(keys, np.int64)])[0].tolist()


def test_integer_lookup_numbers_keys_as_one_process_does_the_joined_batch(run):
    batches = np.random.default_rng(0).integers(-9, 9, (4, 5)) << 40

    def check(framework):
        lookup = framework.dmp.IntegerLookup(9)
        layer = framework.dmp.DistributedEmbedding([framework.table(10, 1)])
        layer.set_weights([np.arange(10)[:, None]])
        own = [batch[kit.own_samples(5)][: 2 * roundel.rank()] for batch in batches]
        rows = [
            framework.call(layer, [np.array(numbers_of(framework, lookup, k), int)]) for k in own
        ]
        return own, [each[0].ravel().tolist() for each in rows], lookup.get_vocabulary()

    keys, rows, vocabularies = zip(*run(check), strict=True)
    joined = [key for step in zip(*keys, strict=True) for own in step for key in own]
    expected = [-1, *dict.fromkeys(joined)][:10]
    assert vocabularies == (expected,) * 3
    for own_keys, own_rows in zip(keys, rows, strict=True):
        assert own_rows == [
            [(key in expected) and expected.index(key) for key in k] for k in own_keys
        ]


def test_without_dp_input_each_rank_numbers_the_keys_of_its_own_inputs(run):
    def check(framework):
        dmp, rank = framework.dmp, roundel.rank()
        by_samples = dmp.DistributedEmbedding([framework.table(4, 1)])
        lookups = [dmp.IntegerLookup(3) for _ in range(4)]
        layer = dmp.DistributedEmbedding([framework.table(4, 1) for _ in lookups], dp_input=False)
        inputs = layer.strategy.input_ids_list[rank]
        ids = [numbers_of(framework, lookups[i], [10 * i, 7, 10 * i]) for i in inputs]
        assert ids == [[1, 2, 1]] * len(inputs)
        framework.call(layer, ids)
        with pytest.raises(Exception, match="tell each IntegerLookup which it feeds"):
            framework.call(by_samples, ids[:1])
        told = numbers_of(framework, dmp.IntegerLookup(3, shared=True), [rank])
        framework.call(by_samples, [told])
        return told

    assert run(check) == [[1], [2], [3]]


def test_keys_that_each_rank_numbers_by_itself_are_refused_with_dp_input(run):
    def check(framework):
        gc.collect()  # The layers of earlier tests.
        dmp, lookup = framework.dmp, framework.dmp.IntegerLookup(3, shared=False)
        layer = dmp.DistributedEmbedding([framework.table(4, 1)])
        with pytest.raises(Exception, match="leave out shared=False"):
            framework.call(layer, [numbers_of(framework, lookup, [roundel.rank()])])

        own = numbers_of(framework, lookup, [7, 8, 7])
        by_tables = dmp.DistributedEmbedding([framework.table(4, 1) for _ in own], dp_input=False)
        framework.call(layer, [[0]])
        framework.call(by_tables, [own])

    run(check)


def test_a_rank_that_runs_out_of_batches_is_an_error_with_a_remedy(run):
    def check(framework):
        layer = framework.dmp.DistributedEmbedding([framework.table(4, 1)])
        lookup = framework.dmp.IntegerLookup(3, shared=True)
        for call in (
            lambda: framework.call(layer, [[0]]),
            lambda: numbers_of(framework, lookup, [5]),
        ):
            if roundel.rank() > 0:
                with pytest.raises(Exception, match="give them equally many"):
                    call()
            roundel.join()

    run(check)


@pytest.mark.long
def test_the_example_learns(run):
    examples = ROOT / "examples"

    def train(framework):
        framework.seed(roundel.rank())
        with (
            mock.patch.object(sys, "argv", [framework.EXAMPLE, "--steps=150"]),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            runpy.run_path(str(examples / framework.EXAMPLE))["main"]()
        return output.getvalue()

    # The numerical feature alone gives 0.6.
    assert (
        float(re.search(r"accuracy ([\d.]+) with tables of \[\(50000, 16", run(train)[0])[1]) > 0.8
    )
