"""Values, shapes, gradients and errors of the collectives. The checks run on the ranks."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
from harness import launch, python_with

NUMERIC = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
NUMERIC += ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture(params=["eager", "graph"])
def on_ranks(job, request):
    """Calls `check(run, rank)` on the ranks; `run(f, *args)` calls f eagerly or as a graph."""
    mode = request.param

    def run(function, *args):
        return (tf.function(function, autograph=False) if mode == "graph" else function)(*args)

    return lambda check: job.run(lambda: check(run, hvd.rank()))


def sample(rank, rows=4):
    return np.random.default_rng(rank).integers(1, 5, (rows, 2)).astype(np.float64)


def test_every_collective_on_every_type(on_ranks):
    def check(run, rank):
        def collectives(xs):
            return (
                hvd.grouped_allreduce(xs[:-1], op=hvd.Sum),
                hvd.grouped_reducescatter(xs[:-1], op=hvd.Sum),
                hvd.grouped_allgather([x[: rank + 1] for x in xs]),
                [hvd.broadcast(x, 2) for x in xs],
                [hvd.alltoall(x[:3]) for x in xs],
            )

        dtypes = [tf.as_dtype(name) for name in [*NUMERIC, "bool"]]
        results = run(collectives, [tf.cast(sample(rank) - 1, dtype) for dtype in dtypes])
        inputs = [sample(r) - 1 for r in range(3)]
        expected = (
            sum(inputs),
            np.array_split(sum(inputs), 3)[rank],
            np.concatenate([inputs[r][: r + 1] for r in range(3)]),
            inputs[2],
            np.stack([each[rank] for each in inputs]),
        )
        for outputs, values in zip(results, expected, strict=True):
            for output, dtype in zip(outputs, dtypes, strict=False):
                assert output.dtype == dtype
                assert output.numpy().tobytes() == values.astype(dtype.as_numpy_dtype).tobytes()
                assert output.shape == values.shape

    on_ranks(check)


def test_reduce_ops_and_scale_factors(on_ranks):
    def check(run, rank):
        stacked = np.stack([sample(r) for r in range(3)])
        references = {
            None: np.mean,
            hvd.Sum: np.sum,
            hvd.Min: np.min,
            hvd.Max: np.max,
            hvd.Product: np.prod,
        }
        for op, reference in references.items():
            reduce = functools.partial(hvd.allreduce, op=op, prescale_factor=2, postscale_factor=3)
            assert_allclose(run(reduce, sample(rank)), 3 * reference(2 * stacked, axis=0))
        with pytest.warns(DeprecationWarning, match="average"):
            assert hvd.allreduce(1.0, average=False) == 3
        with pytest.raises(ValueError, match="op"):
            hvd.allreduce(1.0, average=True, op=hvd.Sum)

    on_ranks(check)


def test_inputs_are_left_unchanged(on_ranks):
    def check(run, rank):
        variable, constant = tf.Variable([1.0, 2.0]), tf.constant([3.0, 4.0])

        def reduce(x):
            kept = x * 2
            return hvd.grouped_allreduce([variable, x, kept, kept, x * 3], op=hvd.Sum), kept + 0.5

        for _ in range(2):
            sums, kept = run(reduce, constant)
            assert_array_equal(sums, [[3, 6], [9, 12], [18, 24], [18, 24], [27, 36]])
            assert_array_equal([variable, constant, kept], [[1, 2], [3, 4], [6.5, 8.5]])

    on_ranks(check)


def test_empty_tensors_and_lists(on_ranks):
    def check(run, rank):
        empty = tf.zeros([0, 2])
        for collective in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
            assert run(collective, empty).shape == [0, 2]
        assert run(hvd.allgather, tf.ones([rank, 2])).shape == [3, 2]
        assert run(hvd.reducescatter, tf.ones([1, 2])).shape == [int(rank == 0), 2]
        assert hvd.grouped_allreduce([]) == hvd.grouped_reducescatter([]) == []

    on_ranks(check)


def test_alltoall_with_splits(on_ranks):
    def check(run, rank):
        rows, counts = run(lambda x: hvd.alltoall(x, [rank, 1, 0]), tf.range(4) + 10 * rank)
        assert rows.numpy().tolist() == [[10, 20, 21], [0, 11, 22], []][rank]
        assert counts.numpy().tolist() == [[0, 1, 2], [1, 1, 1], [0, 0, 0]][rank]
        assert counts.dtype == tf.int32

    on_ranks(check)


def test_an_incoming_gradient_may_have_another_float_type(on_ranks):
    def check(run, rank):
        def differentiate(x):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                outputs = hvd.alltoall(x, [1, 1, 1])[0], hvd.allreduce(x)
            return [tape.gradient(y, x, tf.fill(tf.shape(y), rank + 1.0)) for y in outputs]

        for dtype in (tf.float16, tf.float64):
            returned, averaged = run(differentiate, tf.ones(4, dtype))
            assert returned.dtype == averaged.dtype == dtype
            assert_array_equal([returned, averaged], [[1, 2, 3, 0], [2] * 4])

    on_ranks(check)


def test_compression(on_ranks):
    class Halves(hvd.Compression.fp16):
        @staticmethod
        def compress(tensor):
            return tf.cast(tensor * 2, tf.int32), tensor.dtype

        @staticmethod
        def decompress(tensor, ctx):
            return tf.cast(tensor, ctx) / 2

    def check(run, rank):
        def average(value, compression):
            return run(lambda x: hvd.allreduce(x, compression=compression), tf.constant(value))

        assert average(1.001, hvd.Compression.fp16).numpy() == np.float32(1 + 2**-10)
        assert average(1.001, hvd.Compression.bf16).numpy() == 1
        assert average(40000.0, hvd.Compression.fp16).numpy() == 40000
        assert average(1.7, Halves).numpy() == 1.5
        packed, ctx = hvd.Compression.bf16.compress(tf.constant(1.0))
        assert packed.dtype == tf.bfloat16
        assert hvd.Compression.bf16.decompress(packed, ctx).dtype == tf.float32
        with pytest.raises(TypeError, match="compression"):
            hvd.allreduce(1.0, compression="fp16")

    on_ranks(check)


def test_indexed_slices(on_ranks):
    def check(run, rank):
        slices = tf.IndexedSlices(
            tf.fill([2, 1], 3.0 * rank), tf.constant([0, rank]), tf.constant([5, 1])
        )
        sparse, dense = run(lambda: hvd.grouped_allreduce([slices, float(rank)]))
        assert_array_equal(sparse.indices, [0, 0, 0, 1, 0, 2])
        assert_array_equal(sparse.values[:, 0], [0, 0, 1, 1, 2, 2])
        assert_array_equal(sparse.dense_shape, [5, 1])
        assert dense == 1
        with pytest.raises(NotImplementedError, match="IndexedSlices"):
            hvd.allreduce(slices, op=hvd.Max)

    on_ranks(check)


def test_bool_reduces_as_any_and_all(on_ranks):
    def check(run, rank):
        flags = tf.constant([False, rank == 1, True])
        assert_array_equal(run(lambda: hvd.allreduce(flags, op=hvd.Max)), [False, True, True])
        assert_array_equal(run(lambda: hvd.allreduce(flags, op=hvd.Min)), [False, False, True])

    on_ranks(check)


def test_join_feeds_dense_and_sparse_reductions(on_ranks):
    def check(run, rank):
        if rank == 1:
            slices = tf.IndexedSlices(tf.constant([[6.0]]), tf.constant([1]), tf.constant([2, 1]))
            dense, sparse = run(lambda: hvd.grouped_allreduce([3.0, slices]))
            assert dense == 1
            assert_array_equal(tf.convert_to_tensor(sparse), [[0], [2]])
        assert run(hvd.join) == 1

    on_ranks(check)


def test_variables_and_objects(on_ranks):
    def check(run, rank):
        variables = [tf.Variable([rank, 5.0]), tf.Variable(rank), tf.Variable(rank == 1)]
        values = run(lambda: hvd.broadcast_(variables[:1], 2))
        run(lambda: hvd.broadcast_variables(variables[1:], 1))
        assert [each.numpy().tolist() for each in values + variables] == [[2, 5], [2, 5], 1, True]
        assert hvd.broadcast_object({"rank": rank}, 1) == {"rank": 1}
        assert hvd.broadcast_object_fn(2)(rank) == 2
        assert hvd.allgather_object("x" * rank) == ["", "x", "xx"]
        with pytest.raises(RuntimeError, match="broadcast_variables"):
            hvd.broadcast_global_variables(0)

    on_ranks(check)


def test_process_sets_and_queries(on_ranks):
    def check(run, rank):
        pair = hvd.add_process_set([0, 2])
        number = pair.process_set_id

        def queries():
            world = [hvd.size_op(), hvd.rank_op(), hvd.local_size_op(), hvd.local_rank_op()]
            return [*world, hvd.size_op(number), *map(hvd.process_set_included_op, (number, 999))]

        local = [hvd.local_size(), hvd.local_rank()]
        assert_array_equal(run(queries), [3, rank, *local, 2, rank != 1, -3])
        if rank == 1:
            with pytest.raises(tf.errors.InvalidArgumentError):
                run(lambda: hvd.allreduce(1.0, process_set=pair))
        else:
            assert run(lambda: hvd.allreduce(rank + 1.0, op=hvd.Sum, process_set=pair)) == 4
            assert run(lambda: hvd.broadcast(rank, 2, process_set=pair)) == 2
            if rank == 2:
                assert run(lambda: hvd.allreduce(6.0, process_set=pair)) == 3
            last = run(lambda: hvd.join(process_set=pair))
            assert hvd.broadcast(rank, last, process_set=pair) == 2
        invented = hvd.ProcessSet([0, 2])
        invented.process_set_id = 999
        for kind in (ValueError, tf.errors.InvalidArgumentError):
            with pytest.raises(kind, match="not registered"):
                run(lambda: hvd.allreduce(1.0, process_set=invented))
        with pytest.raises(ValueError, match="not registered"):
            tf.function(lambda: hvd.alltoall([1, 2], process_set=invented))()
        with pytest.raises(ValueError, match="999 is not registered"):
            hvd.size_op(999)
        hvd.remove_process_set(pair)
        with pytest.raises(ValueError, match="not registered"):
            hvd.allgather([1], process_set=pair)

    on_ranks(check)


def test_gradients(on_ranks):
    def check(run, rank):
        def gradient(collective, rows=4):
            """Of the sum of the output, with row i on rank r weighted (r + 1) * (i + 1)."""

            def compute(x):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    y = collective(x)
                    loss = tf.reduce_sum(y * tf.cumsum(tf.ones_like(y)) * (rank + 1))
                return tape.gradient(loss, x)

            return run(compute, tf.ones([rows])).numpy().tolist()

        assert gradient(hvd.allreduce) == [2, 4, 6, 8]
        assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2)) == [
            12,
            24,
            36,
            48,
        ]
        assert gradient(lambda x: hvd.grouped_allreduce([x * 5, 1, x], name="g")[2]) == [2, 4, 6, 8]
        assert gradient(hvd.allgather, rank + 1) == [[2], [4, 6], [8, 10, 12]][rank]
        assert gradient(lambda x: hvd.broadcast(x, 1)) == ([2, 4, 6, 8] if rank == 1 else [0] * 4)
        sent_home = [[1, 2, 3, 0], [2, 4, 6, 0], [3, 6, 9, 0]][rank]
        assert gradient(lambda x: hvd.alltoall(x, [1, 1, 1])[0]) == sent_home
        assert gradient(hvd.reducescatter) == [1, 2, 2, 3]
        assert gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum)) == [3, 6, 6, 9]

    on_ranks(check)


def test_faults_raise_horovods_errors_and_leave_the_job_usable(on_ranks):
    def check(run, rank):
        errors, ones = tf.errors, tf.ones([3])
        faults = [
            (errors.FailedPreconditionError, lambda: hvd.allreduce(tf.ones([rank + 1]))),
            (errors.FailedPreconditionError, lambda: hvd.allreduce(1 if rank else 1.0)),
            (errors.FailedPreconditionError, lambda: hvd.broadcast(ones, rank)),
            (errors.FailedPreconditionError, lambda: hvd.allgather(1.0)),
            (errors.FailedPreconditionError, lambda: hvd.allgather([1.0] if rank else 1.0)),
            (errors.InvalidArgumentError, lambda: hvd.broadcast(ones, 3)),
            (errors.InvalidArgumentError, lambda: hvd.alltoall(tf.ones([4]))),
            (errors.InvalidArgumentError, lambda: hvd.alltoall(ones, [1, 1])),
            (errors.InvalidArgumentError, lambda: hvd.alltoall(ones, [2, 2, 2])),
            (errors.InvalidArgumentError, lambda: hvd.alltoall(ones, [[1, 1, 1]])),
            (errors.InvalidArgumentError, lambda: hvd.reducescatter(1.0)),
            (errors.AbortedError, lambda: hvd.reducescatter(ones, op=hvd.Min)),
        ]
        for error, fault in faults:
            with pytest.raises(error):
                run(fault)
            assert hvd.allreduce(1, op=hvd.Sum) == 3

    on_ranks(check)


def test_shape_inference():
    def shapes(collective, shape):
        graph = tf.function(collective).get_concrete_function(tf.TensorSpec(shape))
        return [tensor.shape for tensor in tf.nest.flatten(graph.structured_outputs)]

    assert shapes(lambda x: hvd.broadcast(x, 0), [None, 3]) == [[None, 3]]
    assert shapes(lambda x: hvd.grouped_allgather([x, x[0]]), [2, 3, 4]) == [
        [None, 3, 4],
        [None, 4],
    ]
    assert shapes(lambda x: hvd.alltoall(x, [1]), [2, 3]) == [[None, 3], [None]]
    assert shapes(hvd.allgather, None)[0].rank is None
    assert shapes(lambda _: [hvd.join(), hvd.size_op()], []) == [[], []]


def test_before_init_and_after_a_peer_has_left():
    script = """
import pytest, tensorflow as tf, roundel.tensorflow as hvd
assert hvd.process_set_included_op() == -1
pytest.raises(ValueError, hvd.allreduce, 1.0)
pytest.raises(tf.errors.FailedPreconditionError, hvd.allgather, [1.0])
hvd.init()
step = tf.function(lambda: hvd.allreduce(1.0, op=hvd.Sum), autograph=False)
assert step() == 2
if hvd.rank() == 0:
    pytest.raises(tf.errors.UnknownError, step)
"""
    result = launch(2, python_with("tensorflow"), "-c", script, timeout=180)
    assert result.returncode == 0, result.stderr
