"""What the Python layer adds to the engine: arguments, return values, errors and lifetimes."""

import contextlib
import gc
import pickle
import socket
import threading
import weakref

import numpy as np
import pytest

import roundel
from harness import Job


@pytest.fixture(scope="module", params=["one host", "openmpi", "mpich"])
def job(request):
    starter = None
    if request.param != "one host":
        starter = request.getfixturevalue("cluster").mpirun(request.param, {"a": 1, "b": 1})
    with Job(2, starter=starter) as ranks:
        yield ranks


def on_both_ranks(body):
    """Makes a test of a function that asserts on each of two ranks."""

    def test(job):
        job.run(lambda: body(roundel.rank()))

    return test


@on_both_ranks
def test_placement(rank):
    local = (roundel.local_rank(), roundel.local_size())
    cross = (roundel.cross_rank(), roundel.cross_size())
    together = len(set(roundel.allgather_object(socket.gethostname()))) == 1
    assert (local, cross) == (((rank, 2), (0, 1)) if together else ((0, 1), (rank, 2)))
    assert (roundel.size(), roundel.is_homogeneous()) == (2, True)
    assert roundel.allgather([rank]).tolist() == [0, 1]


@on_both_ranks
def test_allreduce_averages_by_default_and_leaves_its_input(rank):
    values = np.full(3, rank + 1.0)
    result = roundel.allreduce(values)
    assert (result.tolist(), values.tolist()) == ([1.5] * 3, [rank + 1.0] * 3)
    assert result.flags.writeable
    assert roundel.allreduce(values, prescale_factor=2, postscale_factor=0.25)[0] == 0.75
    with pytest.warns(DeprecationWarning, match="average"):
        assert roundel.allreduce(values, False)[0] == 3
    with pytest.raises(ValueError, match="not both"):
        roundel.allreduce(values, average=True, op=roundel.Sum)


@on_both_ranks
def test_scalars_lists_and_read_only_arrays_are_inputs_too(rank):
    assert roundel.allreduce(rank, op=roundel.Sum).shape == ()
    assert roundel.allreduce(np.float16(40000)) == 40000
    assert roundel.broadcast([[rank]], 1).tolist() == [[1]]
    assert roundel.allreduce(np.broadcast_to(float(rank), (2, 2))).tolist() == [[0.5] * 2] * 2
    assert roundel.grouped_allreduce([]) == []


@on_both_ranks
def test_every_form_in_place_returns_its_input(rank):
    for name, expected in (("allreduce", 0.5), ("broadcast", 1)):
        root = [1] if name == "broadcast" else []
        for form in ("{}_", "{}_async_", "grouped_{}_", "grouped_{}_async_"):
            values = np.full(700, float(rank))
            grouped = form.startswith("grouped")
            result = getattr(roundel, form.format(name))([values] if grouped else values, *root)
            result = roundel.synchronize(result) if "async" in form else result
            assert (result[0] if grouped else result) is values
            assert (values == expected).all()


@on_both_ranks
def test_strided_and_transposed_arrays_are_updated_in_logical_order(rank):
    base = np.arange(6.0).reshape(2, 3)
    values = np.asfortranarray(base) if rank == 1 else base.copy()
    assert (roundel.allreduce_(values, op=roundel.Sum) == 2 * base).all()
    whole = np.full(6, float(rank))
    roundel.broadcast_(whole[::-2], 1)
    assert whole.tolist() == [rank, 1] * 3


@on_both_ranks
def test_a_transposed_array_has_its_result_once_poll_says_so(rank):
    values = np.full((2, 3), float(rank))
    handle = roundel.allreduce_async_(values.T)
    roundel.barrier()
    while not roundel.poll(handle):
        pass
    assert (values == 0.5).all()
    with pytest.warns(RuntimeWarning, match="did not get its result"):
        roundel.allreduce_async_(values.T)
    roundel.barrier()


@on_both_ranks
def test_a_second_waiter_does_not_spoil_the_result(rank):
    values = np.full((2000, 2000), float(rank))
    handle = roundel.allreduce_async_(values.T)
    roundel.barrier()

    def wait():
        with contextlib.suppress(roundel.UsageError):
            roundel.synchronize(handle)

    threads = [threading.Thread(target=wait) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (roundel.synchronize(handle) == 0.5).all()


@on_both_ranks
def test_uneven_shares(rank):
    rows = np.arange(4) + 10 * rank
    assert roundel.alltoall(rows).tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
    received, splits = roundel.alltoall(rows, [1, 2])
    assert received.tolist() == [[0, 10], [1, 2, 11, 12]][rank]
    assert splits.tolist() == [rank + 1] * 2
    assert roundel.reducescatter(np.arange(3.0)).tolist() == [[0, 1], [2]][rank]
    assert roundel.reducescatter(np.arange(3.0), splits=[0, 3]).tolist() == [[], [0, 1, 2]][rank]


@on_both_ranks
def test_a_mismatch_shows_both_sides(rank):
    with pytest.raises(roundel.MismatchError, match=r"'w'.*rank 0 has \[1\], rank 1 has \[2\]"):
        roundel.allreduce(np.ones(rank + 1), name="w")
    assert roundel.allreduce(np.ones(1), name="w") == 1


@on_both_ranks
def test_a_bad_argument_on_one_rank_fails_on_both_and_keeps_them_in_step(rank):
    frozen = np.ones(2)
    frozen.flags.writeable = False
    shared = np.ones(2)
    calls = {
        "complex128 is not supported": lambda: roundel.allreduce(np.ones(2, complex)),
        "byte order": lambda: roundel.allreduce(np.ones(2, ">f4")),
        "object is not supported": lambda: roundel.allgather([None]),
        "inhomogeneous": lambda: roundel.allgather([[1], [1, 2]]),
        "read-only": lambda: roundel.allreduce_(frozen),
        "not a list": lambda: roundel.allreduce_([1.0]),
        "list or tuple of arrays": lambda: roundel.grouped_allreduce(np.ones((2, 2))),
        "share memory": lambda: roundel.grouped_allreduce_([shared, shared]),
        "op must be": lambda: roundel.allreduce(np.ones(2), op="sum"),
        "mask would be lost": lambda: roundel.allreduce(np.ma.array([1.0, 2.0], mask=[0, 1])),
        "9 is not a reduce op": lambda: roundel.allreduce(np.ones(2), op=9),
        "compression must be": lambda: roundel.allreduce(np.ones(2), compression="fp16"),
        "name must be": lambda: roundel.allreduce(np.ones(2), name=3),
        "root_rank must be": lambda: roundel.broadcast(np.ones(2), 0.5),
        "splits must be": lambda: roundel.alltoall(np.ones(2), [0.5, 1.5]),
    }
    for message, call in calls.items():
        if rank == 1:
            with pytest.raises(ValueError, match=message):
                call()
        else:
            with pytest.raises(roundel.MismatchError, match=f"(?s)rank 1 could not .*{message}"):
                roundel.allreduce(np.ones(2))
        assert roundel.allreduce(rank, op=roundel.Sum) == 1


@on_both_ranks
def test_a_dropped_handle_keeps_its_array_until_the_operation_ends(rank):
    if rank == 1:
        roundel.barrier()
        assert (roundel.allreduce(np.zeros(100_000), name="dropped") == 1).all()
        roundel.barrier()
        roundel.barrier()
        return
    values = np.full(100_000, 2.0)
    alive = weakref.ref(values)
    assert not roundel.poll(roundel.allreduce_async_(values, name="dropped"))
    del values
    gc.collect()
    assert alive() is not None
    for _ in range(3):
        roundel.barrier()
    assert alive() is None


@on_both_ranks
def test_a_blocked_thread_does_not_hold_the_interpreter(rank):
    results = {}

    def reduce(name):
        results[name] = roundel.allreduce(rank + 1, name=name, op=roundel.Sum)

    first, second = ("a", "b") if rank == 0 else ("b", "a")
    thread = threading.Thread(target=reduce, args=[first])
    thread.start()
    reduce(second)
    thread.join()
    assert results == {"a": 3, "b": 3}


@on_both_ranks
def test_join(rank):
    if rank == 1:
        assert roundel.allreduce(np.full(2, 4.0)).tolist() == [2, 2]
    assert roundel.join() == 1


@on_both_ranks
def test_process_sets(rank):
    alone = roundel.ProcessSet([1])
    assert (alone.size(), alone.rank(), alone.process_set_id) == (None, None, None)
    with pytest.raises(ValueError, match="not registered"):
        roundel.barrier(alone)
    assert roundel.add_process_set(alone) is alone
    assert (alone.size(), alone.included()) == (1, rank == 1)
    if rank == 1:
        assert (alone.rank(), roundel.broadcast(7, 1, process_set=alone)) == (0, 7)
    else:
        with pytest.raises(ValueError, match="rank 0 is not in process set"):
            alone.rank()
    with pytest.raises(ValueError, match="already form"):
        roundel.add_process_set([1])
    assert roundel.remove_process_set(alone)
    assert not roundel.remove_process_set(alone)
    assert not roundel.remove_process_set(roundel.global_process_set)


@on_both_ranks
def test_a_stored_process_set_keeps_its_ranks_whatever_its_id_now_means(rank):
    roundel.shutdown()
    roundel.init()
    original = roundel.add_process_set([0])
    assert original.included() == (rank == 0)
    stored = pickle.loads(pickle.dumps(original))
    roundel.shutdown()
    roundel.init()
    other = roundel.add_process_set([1])
    assert other.process_set_id == stored.process_set_id
    with pytest.raises(ValueError, match="not registered"):
        stored.included()
    roundel.add_process_set([0])
    assert stored.included() == (rank == 0)
    assert roundel.remove_process_set(stored)
    assert roundel.remove_process_set(other)


@on_both_ranks
def test_objects(rank):
    assert roundel.allgather_object({"rank": rank}) == [{"rank": 0}, {"rank": 1}]
    assert roundel.broadcast_object(lambda: rank, root_rank=1)() == 1
    with pytest.raises(TypeError if rank == 0 else roundel.MismatchError, match="pickle"):
        roundel.broadcast_object(threading.Lock())


@on_both_ranks
def test_check_replicas_names_the_first_difference(rank):
    roundel.check_replicas({"kernel": np.full(3, np.nan), "bias": 1})
    signed_zero = np.array([0.0, -0.0][rank])
    with pytest.raises(roundel.MismatchError, match="rank 0 has 'bias'"):
        roundel.check_replicas([("kernel", np.ones(3)), ("bias", signed_zero), ("last", rank)])
    with pytest.raises(
        roundel.MismatchError, match="rank 0 has no more arrays, rank 1 has 'extra'"
    ):
        roundel.check_replicas({"extra": 1} if rank else {})


@on_both_ranks
def test_init_may_follow_shutdown(rank):
    alone = roundel.ProcessSet([0])
    for _ in range(3):
        roundel.barrier()
        roundel.shutdown()
        assert (roundel.is_initialized(), alone.process_set_id) == (False, None)
        with pytest.raises(ValueError, match="has not been initialized"):
            roundel.rank()
        with pytest.raises(roundel.CollectiveError, match="has not been initialized"):
            roundel.barrier()
        roundel.init(process_sets=[alone])
        roundel.init(process_sets=[alone])
        assert alone.process_set_id == 1
        assert roundel.allreduce(rank, op=roundel.Sum) == 1
    roundel.remove_process_set(alone)


@on_both_ranks
def test_outputs_are_ordinary_arrays_whatever_the_kind_of_input(rank):
    class Tagged(np.ndarray):
        pass

    for shape in (), (0, 3), (2, 3), (300, 200):
        values = np.full(shape, rank + 1, np.int16)
        for given in values, values.view(Tagged), values.T, np.broadcast_to(values, shape):
            total = roundel.allreduce(given, op=roundel.Sum)
            assert (type(total), total.dtype, total.shape) == (np.ndarray, np.int16, given.shape)
            assert total.flags.carray  # Row-major, aligned and writable.
            view = total[...]
            del total
            roundel.allreduce(np.zeros_like(values))  # It would take memory that was freed.
            assert (view == 3).all()


@on_both_ranks
def test_a_large_allreduce_reaches_an_output_at_any_offset(rank):
    # Beyond a rank's share of most caches, so that the output is written around it.
    values = np.arange(24_000_003, dtype=np.int32)
    padded = np.full(len(values) + 2, -1, np.int32)
    roundel.allreduce(values + rank, op=roundel.Sum, out=padded[1:-1])
    assert np.array_equal(padded[1:-1], 2 * values + 1)
    assert padded[0] == padded[-1] == -1


@on_both_ranks
def test_results_go_to_out(rank):
    for columns in 1, 50_000:
        inputs = [np.arange(2.0 * columns).reshape(2, columns) + 7 * each for each in (0, 1)]
        for collective, expected in [
            (roundel.allreduce, sum(inputs) / 2),
            (roundel.reducescatter, sum(inputs)[rank : rank + 1] / 2),
            (lambda x, out: roundel.broadcast(x, 1, out=out), inputs[1]),
            (roundel.allgather, np.concatenate(inputs)),
            (roundel.alltoall, np.stack([each[rank] for each in inputs])),
        ]:
            out = np.full_like(expected, -1)
            assert collective(inputs[rank], out=out) is out
            np.testing.assert_array_equal(out, expected)


@on_both_ranks
def test_an_out_that_does_not_fit_is_left_alone(rank):
    values = np.ones(4)
    for out, fault in [
        (np.zeros(4, np.float32), "out holds float32, and the input float64$"),
        (np.zeros(8)[::2], "out must be row-major$"),
        (values, "out shares memory with the input$"),
    ]:
        with pytest.raises(roundel.UsageError, match=fault):
            roundel.allreduce(values, op=roundel.Sum, out=out)
    with pytest.raises(roundel.UsageError, match="only a NumPy array"):
        roundel.allreduce(values, out=[0.0] * 4)
    for collective, rows in (roundel.allreduce, 4), (roundel.allgather, 8):
        out = np.zeros((2, 2))
        with pytest.raises(roundel.MismatchError, match=rf"\[2, 2\], and the result \[{rows}\]"):
            collective(values, out=out)
        assert not out.any()
    assert roundel.allreduce(values, op=roundel.Sum).tolist() == [2] * 4
