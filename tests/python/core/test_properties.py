"""Random collectives on real processes, against NumPy on one."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import roundel
from harness import Job
from namespaces import library_of

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
INTEGERS = [np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32, np.uint64, np.int64]
UFUNCS = {
    roundel.Sum: np.add,
    roundel.Average: np.add,
    roundel.Min: np.minimum,
    roundel.Max: np.maximum,
    roundel.Product: np.multiply,
}
WIRES = {"none": None, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass
class Case:
    collective: str
    options: dict
    inputs: list  # By rank, then by tensor; and so is `expected`.
    expected: list
    splits: list | None = None


def reduce_serially(arrays, op, compression):
    dtype = arrays[0].dtype
    stack = np.stack(arrays)
    if dtype.type not in FLOATS:
        if op == roundel.Average:
            return np.trunc(stack.sum(0, dtype=np.float64) / len(arrays)).astype(dtype)
        return UFUNCS[op].reduce(stack, 0, dtype=dtype)
    wire = (WIRES[compression] if dtype.itemsize > 2 else None) or dtype.type
    accumulator = np.float64 if wire is np.float64 else np.float32
    total = UFUNCS[op].accumulate(stack.astype(accumulator).astype(wire).astype(accumulator))[-1]
    scale = accumulator(1 / len(arrays) if op == roundel.Average else 1)
    return (total * scale).astype(wire).astype(dtype)


@st.composite
def cases(draw, ranks, exact):
    """With `exact`, floats are such that no order of reducing four of them rounds."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    collective = draw(
        st.sampled_from(["allreduce", "reducescatter", "broadcast", "allgather", "alltoall"])
    )
    reduces = "reduce" in collective
    op, compression = draw(st.sampled_from(list(UFUNCS))), draw(st.sampled_from(list(WIRES)))
    root = draw(st.integers(0, ranks - 1))
    options = {"root_rank": root} if collective == "broadcast" else {}
    if reduces:
        options = {"op": op, "compression": getattr(roundel.Compression, compression)}

    inputs, expected, all_splits = [], [], []
    for _ in range(draw(st.integers(1, 3))):
        bools = [] if reduces and op == roundel.Average else [np.bool_]
        dtype = draw(st.sampled_from(FLOATS + INTEGERS + bools))
        row = draw(st.sampled_from([(), (3,), (2, 2), (0,)]))
        splits = random.integers(0, draw(st.sampled_from([2, 40])), (ranks, ranks))
        uneven = collective in ("allgather", "alltoall")
        rows = [splits[rank if uneven else 0].sum() for rank in range(ranks)]
        low, high = (-4, 4) if dtype in FLOATS else (0, 2 if dtype is np.bool_ else 100)
        arrays = [random.uniform(low, high, (n, *row)) for n in rows]
        whole = exact or dtype not in FLOATS
        arrays = [(each.astype(int) if whole else each).astype(dtype) for each in arrays]
        if collective == "allreduce":
            results = [reduce_serially(arrays, op, compression)] * ranks
        elif collective == "reducescatter":
            results = np.array_split(reduce_serially(arrays, op, compression), ranks)
        elif collective == "broadcast":
            results = [arrays[root]] * ranks
        elif collective == "allgather":
            results = [np.concatenate(arrays)] * ranks
        else:
            parts = [np.split(arrays[r], np.cumsum(splits[r])[:-1]) for r in range(ranks)]
            results = [np.concatenate([sent[r] for sent in parts]) for r in range(ranks)]
        inputs.append(arrays)
        expected.append(results)
        all_splits.append(splits)
    by_rank = [list(zip(*each, strict=True)) for each in (inputs, expected)]
    return Case(collective, options, *by_rank, all_splits if collective == "alltoall" else None)


def run_in_own_order(planned, seed):
    rank = roundel.rank()
    handles = {}
    for index in np.random.default_rng([seed, rank]).permutation(len(planned)):
        case = planned[index]
        splits = {"splits": [each[rank] for each in case.splits]} if case.splits else {}
        start = getattr(roundel, f"grouped_{case.collective}_async")
        handles[index] = start(case.inputs[rank], name=f"case {index}", **case.options, **splits)
    return [roundel.synchronize(handles[index]) for index in range(len(planned))]


def check_random_cases(job, exact=False):
    @settings(
        max_examples=20,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(cases(job.ranks, exact), min_size=1, max_size=6), st.integers(0, 1000))
    def check(planned, seed):
        for rank, results in enumerate(job.run(run_in_own_order, planned, seed)):
            for case, result in zip(planned, results, strict=True):
                outputs, received = result if case.splits else (result, [])
                for rows, splits in zip(received, case.splits or [], strict=True):
                    np.testing.assert_array_equal(
                        rows, splits[:, rank].astype(np.int32), strict=True
                    )
                for actual, wanted in zip(outputs, case.expected[rank], strict=True):
                    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
                    assert actual.tobytes() == wanted.tobytes()

    check()


@pytest.mark.parametrize(
    ("ranks", "direct_read"),
    [(1, "auto"), (2, "never"), (2, "always"), (3, "always"), (4, "auto"), (5, "never")],
)
def test_collectives_match_numpy_bit_for_bit(ranks, direct_read):
    env = {"ROUNDEL_STAGING_BYTES": "256", "ROUNDEL_DIRECT_READ": direct_read}
    with Job(ranks, env=env, framework="numpy") as job:
        check_random_cases(job)


@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
@pytest.mark.parametrize("slots", [(2, 2), (3, 1), (1, 1, 1)], ids=str)
def test_collectives_match_numpy_across_hosts(cluster, flavour, slots):
    starter = cluster.mpirun(flavour, dict(zip("abc", slots, strict=False)))
    env = {"ROUNDEL_STAGING_BYTES": "256", **library_of(flavour)}
    with Job(sum(slots), env=env, framework="numpy", starter=starter) as job:
        check_random_cases(job, exact=max(slots) > 1)
