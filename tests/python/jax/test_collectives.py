"""Each rank can make every rank's input, and so works out the expected result with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roundel.jax as hvd

N = 3
SPLITS = np.array([[1, 0, 2], [2, 2, 0], [0, 1, 3]])  # [sender, receiver]

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])


def values(rank, *shape, seed=0):
    return np.random.default_rng([seed, rank]).integers(-8, 9, shape).astype(np.float32)


def everyones(*shape, seed=0):
    return np.stack([values(rank, *shape, seed=seed) for rank in range(N)])


def maybe_jit(compiled, function):
    return jax.jit(function) if compiled else function


@both_ways
def test_reductions(job, compiled):
    def check():
        x = everyones(4, 3)
        expected = {
            hvd.Average: x.mean(0),
            hvd.Sum: x.sum(0),
            hvd.Min: x.min(0),
            hvd.Max: x.max(0),
            hvd.Product: x.prod(0),
        }

        def reductions(x):
            return (
                {op: hvd.allreduce(x, op=op) for op in expected},
                hvd.allreduce(x.T, op=hvd.Sum, prescale_factor=0.5, postscale_factor=3),
                hvd.grouped_allreduce([x, x], op=hvd.Sum),
                hvd.allreduce(jnp.full(2, 1 + 2**-9), compression=hvd.Compression.bf16),
                x,
            )

        by_op, scaled, tied, rounded, same = maybe_jit(compiled, reductions)(
            jnp.array(x[hvd.rank()])
        )
        for op, result in by_op.items():
            assert_allclose(result, expected[op], rtol=1e-6)
        assert_array_equal(scaled, 1.5 * x.sum(0).T)
        assert_array_equal(tied, [x.sum(0)] * 2)
        assert_array_equal(rounded, [1, 1])
        assert_array_equal(same, x[hvd.rank()])

    job.run(check)


@both_ways
def test_every_dtype_in_one_pytree(job, compiled):
    def check():
        names = "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"
        x = abs(everyones(2))

        def tree(x):
            return {
                "plain": {name: x.astype(jnp.dtype(name)) for name in names.split()},
                "odd": (x * (1 + 2j), x[:0], x[0], None),
            }

        def collectives(own, flag):
            return (
                hvd.allreduce(own, op=hvd.Sum),
                hvd.broadcast(own, 2),
                hvd.allreduce(flag, op=hvd.Max),
                hvd.allreduce(jnp.float16(40000)),
                hvd.allreduce({}),
            )

        with jax.enable_x64():
            results = maybe_jit(compiled, collectives)(tree(x[hvd.rank()]), hvd.rank() == 1)
        expected = (tree(x.sum(0)), tree(x[2]), True, np.float16(40000), {})
        jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), results, expected)

    job.run(check)


def cases(rank):
    """By name: a collective, each rank's input, each rank's result, and the rule for the gradient.

    The rule takes every rank's cotangent and gives this rank's gradient.
    """
    x = everyones(6, 2)
    uneven = [x[each, :each] for each in range(N)]
    sent = [np.split(x[each], np.cumsum(SPLITS[each])) for each in range(N)]

    def sent_back(g):
        parts = [np.split(g[each], np.cumsum(SPLITS[:, each]))[rank] for each in range(N)]
        return np.concatenate([*parts, np.zeros_like(sent[rank][-1])])

    def transposed(a):
        return np.reshape(a, (N, N, 2, 2)).swapaxes(0, 1).reshape(N, 6, 2)

    return {
        "allreduce": (
            lambda v: hvd.allreduce(v, op=hvd.Sum, prescale_factor=2),
            x,
            [2 * x.sum(0)] * N,
            lambda g: 2 * sum(g),
        ),
        "broadcast": (
            lambda v: hvd.broadcast(v, 1),
            x,
            [x[1]] * N,
            lambda g: sum(g) / N * (rank == 1),
        ),
        "allgather": (
            hvd.allgather,
            x,
            [np.concatenate(x)] * N,
            lambda g: np.split(sum(g) / N, N)[rank],
        ),
        "uneven allgather": (
            lambda v: hvd.allgather(v, sizes=[0, 1, 2]),
            uneven,
            [np.concatenate(uneven)] * N,
            lambda g: np.split(sum(g) / N, [0, 1])[rank],
        ),
        "alltoall": (hvd.alltoall, x, transposed(x), lambda g: transposed(g)[rank]),
        "uneven alltoall": (
            lambda v: hvd.alltoall(v, SPLITS[rank], received_splits=SPLITS[:, rank])[0],
            x,
            [np.concatenate([parts[each] for parts in sent]) for each in range(N)],
            sent_back,
        ),
        "reducescatter": (
            hvd.reducescatter,
            x[:, :5],
            np.array_split(x[:, :5].mean(0), N),
            np.concatenate,
        ),
        "reducescatter with splits": (
            lambda v: hvd.reducescatter(v, op=hvd.Sum, postscale_factor=2, splits=[1, 0, 5]),
            x,
            np.split(2 * x.sum(0), [1, 1]),
            lambda g: 2 * N * np.concatenate(g),
        ),
    }


@both_ways
def test_results_and_gradients(job, compiled):
    def check():
        rank = hvd.rank()
        for name, (collective, inputs, results, rule) in cases(rank).items():
            cotangents = [values(each, *results[each].shape, seed=1) for each in range(N)]

            def forward_and_back(x, cotangent, collective=collective):
                result, pull_back = jax.vjp(collective, x)
                return result, *pull_back(cotangent)

            result, gradient = maybe_jit(compiled, forward_and_back)(inputs[rank], cotangents[rank])
            assert_allclose(result, results[rank], rtol=1e-6, err_msg=name)
            assert_allclose(gradient, rule(cotangents), rtol=1e-6, err_msg=name)

    job.run(check)


@both_ways
def test_vmap_equals_a_loop(job, compiled):
    def check():
        rank = hvd.rank()
        table = {name: case[:2] for name, case in cases(rank).items()}
        table["adasum"] = (lambda v: hvd.allreduce(v, op=hvd.Adasum), everyones(6, 2))
        for name, (collective, inputs) in table.items():
            examples = np.stack([inputs[rank], inputs[rank] ** 2 + 1])
            axis = rank  # The ranks need not keep the batch in the same place.
            mapped = maybe_jit(compiled, jax.vmap(collective, in_axes=axis))
            result = mapped(np.moveaxis(examples, 0, axis))
            assert_allclose(result, [collective(x) for x in examples], rtol=1e-6, err_msg=name)

    job.run(check)


def test_uneven_rows_need_no_counts_outside_jit(job):
    def check():
        rank = hvd.rank()
        own = jnp.full(rank + 1, rank + 1.0)
        gathered = hvd.allgather({"x": own, "ids": jnp.array([rank])})
        assert_array_equal(gathered["x"], [1, 2, 2, 3, 3, 3])
        assert_array_equal(gathered["ids"], [0, 1, 2])

        def loss(x):
            _, x = hvd.allgather((jnp.array([rank]), x))
            return (x**2).sum()

        assert_allclose(jax.grad(loss)(own), 2 * own)
        rows, received = hvd.alltoall(jnp.full(4, rank), SPLITS[rank])
        assert_array_equal(received, SPLITS[:, rank].astype(np.int32), strict=True)
        assert_array_equal(rows, np.repeat(range(N), received))

    job.run(check)


def test_control_flow_and_checkpoint_match_one_process(job):
    def model(x, mean):
        def layer(x, weight):
            x = jax.checkpoint(lambda x: jnp.tanh(x * weight + mean(x * x)))(x)
            return jax.lax.cond(weight > 1, lambda: x - mean(x) / 2, lambda: x), None

        return (jax.lax.scan(layer, x, jnp.array([0.5, 2.0, 1.5]))[0] ** 2).sum()

    def check():
        x = everyones(4) / 8
        expected = jax.jit(jax.grad(lambda x: model(x, lambda v: v.mean(0))))(x)
        gradient = jax.grad(lambda x: model(x, hvd.allreduce))
        for function in (gradient, jax.jit(gradient)):
            assert_allclose(function(x[hvd.rank()]), expected[hvd.rank()], atol=1e-5)
        tripled = jax.lax.while_loop(
            lambda v: v < 20, lambda v: (hvd.barrier(), hvd.allreduce(v, op=hvd.Sum))[1], 1
        )
        assert tripled == 27

    job.run(check)


@both_ways
def test_gradients_of_integers_pass_through(job, compiled):
    def check():
        def averaged_gradient(tree):
            return hvd.allreduce(jax.grad(lambda t: t["w"] * t["count"], allow_int=True)(tree))

        gradient = maybe_jit(compiled, averaged_gradient)({"w": 1.0, "count": hvd.rank()})
        assert (gradient["w"], gradient["count"].dtype) == (1, jax.dtypes.float0)

    job.run(check)


def test_second_derivatives(job):
    def check():
        def second(collective):
            first = jax.grad(lambda x: (collective(x) ** 3).sum())
            return jax.jit(jax.grad(lambda x: first(x).sum()))(jnp.array([hvd.rank() + 1.0]))

        assert_allclose(second(hvd.allreduce), [6 * 2], rtol=1e-6)
        # These two rules give the derivative of the ranks' mean loss.
        assert_allclose(second(hvd.allgather), [6 * (hvd.rank() + 1) / N], rtol=1e-6)
        assert_allclose(
            second(lambda x: hvd.broadcast(x, 1)), [12 / N * (hvd.rank() == 1)], rtol=1e-6
        )

    job.run(check)


def test_gradients_are_reduced_where_they_lie(job):
    def check():
        reduce = jax.jit(hvd.allreduce, donate_argnums=0)
        x = (jnp.ones(1 << 16) * hvd.rank()).block_until_ready()
        address = x.unsafe_buffer_pointer()
        compiled = reduce.lower(x).compile()
        assert " copy(" not in compiled.as_text().replace("pred[0]{0} copy(", "")
        result = reduce(x)
        assert_array_equal(result, np.ones(1 << 16))
        assert result.unsafe_buffer_pointer() == address

    job.run(check)


def test_results_stay_on_their_device(job):
    def check():
        device = jax.devices()[1]
        x = jax.device_put(jnp.ones(2), device)
        for function in (hvd.allgather, jax.jit(hvd.allgather), hvd.broadcast_parameters):
            assert function(x).devices() == {device}

    job.run(check)


@both_ways
def test_process_set(job, compiled):
    def check():
        rank = hvd.rank()
        ends = hvd.add_process_set([0, 2])

        def collectives(x):
            gradient = jax.grad(lambda x: hvd.broadcast(x, 2, process_set=ends) * (rank + 1))(x)
            return hvd.allreduce(x, op=hvd.Sum, process_set=ends), gradient

        if ends.included():
            assert maybe_jit(compiled, collectives)(rank + 1.0) == (4, rank)
        else:
            with pytest.raises(hvd.UsageError, match="not in process set"):
                maybe_jit(compiled, collectives)(1.0)
        assert hvd.remove_process_set(ends)

    job.run(check)


def test_broadcast_parameters_keeps_every_kind_of_leaf(job):
    def state(rank):
        return {
            "weights": jnp.full((2, 3), rank, jnp.bfloat16),
            "quantized": jnp.full(2, rank, jnp.float8_e4m3fn),
            "host": np.full((3, 2), rank + 0.1).T,
            "scalars": (rank + 0.1, 2**70 + rank, rank == 1, np.float64(rank), f"run {rank}", None),
            "key": jax.random.key(rank, impl="rbg"),
        }

    def check():
        result, expected = hvd.broadcast_parameters(state(hvd.rank()), 1), state(1)
        for leaf, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
            assert type(leaf) is type(wanted)
            assert getattr(leaf, "dtype", None) == getattr(wanted, "dtype", None)
            assert np.all(leaf == wanted)
        hvd.check_replicas(result)
        assert jax.jit(hvd.broadcast_parameters)(jax.random.key(hvd.rank())) == jax.random.key(0)

        result["host"][1, 1] += hvd.rank() == 2
        with pytest.raises(hvd.MismatchError, match=r"rank 2 has \"\['host'\]"):
            hvd.check_replicas(result)
        with pytest.raises(hvd.MismatchError, match=r"rank 0 has params\['a'\].*params\['b'\]"):
            hvd.broadcast_parameters({"abb"[hvd.rank()]: jnp.zeros(2)})

    job.run(check)
