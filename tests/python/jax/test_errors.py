import jax
import jax.numpy as jnp
import numpy as np
import pytest

import roundel.jax as hvd


@pytest.mark.parametrize(
    ("collective", "rows", "message"),
    [
        ("allreduce", [1, 2, 3], "disagree on the shape"),
        # On rank 1 the total is what was compiled for.
        ("allgather", [1, 2, 3], r"they sent \[1, 2, 3\]"),
        ("alltoall", [3, 6, 9], r"they sent \[1, 2, 3\]"),
        ("reducescatter", [3, 6, 9], "disagree on the shape"),
    ],
)
def test_rows_that_do_not_fit_compiled_code(job, collective, rows, message):
    def check():
        # The product is enough work for JAX to return before the function has run.
        step = jax.jit(lambda x: getattr(hvd, collective)(x @ jnp.ones((300, 300))))
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            (step(jnp.ones((rows[hvd.rank()], 300))), hvd.synchronize())
        assert np.all(np.asarray(step(jnp.ones((3, 300)))) == 300)

    job.run(check)


def test_eager_errors_keep_their_types(job):
    def check():
        x = jnp.ones(hvd.rank() + 1)
        with pytest.raises(hvd.MismatchError, match="disagree on the shape"):
            hvd.allreduce(x)
        with pytest.raises(hvd.MismatchError, match=r"they sent \[1, 2, 3\]"):
            hvd.allgather(x, sizes=[2, 2, 2])
        with pytest.raises(hvd.MismatchError, match=r"they sent \[1, 1, 1\]"):
            hvd.alltoall(jnp.ones(3), received_splits=[0, 1, 2])

    job.run(check)


def test_bad_arguments_on_one_rank_release_the_others(job):
    def check():
        x = jnp.ones(4)
        mistakes = {
            r"tensor\['a'\] is not an array": lambda: hvd.allreduce({"a": "text"}),
            "PRNG key": lambda: hvd.allreduce(jax.random.key(0)),
            "complex": lambda: hvd.allreduce(x * 1j, op=hvd.Max),
            "unsupported dtype float8": lambda: hvd.allreduce(x.astype(jnp.float8_e5m2)),
            "op must be": lambda: hvd.allreduce(x, op=9),
            "compression must be": lambda: hvd.allreduce(x, compression="fp16"),
            "name must be": lambda: hvd.allreduce(x, name=3),
            "fixed numbers": lambda: jax.jit(lambda f: hvd.allreduce(x, prescale_factor=f))(2.0),
            "not among the ranks": lambda: hvd.broadcast(x, 3),
            "is a scalar": lambda: hvd.allgather(1.0),
            "each of the 3 ranks": lambda: hvd.allgather(x, sizes=[4, 4]),
            "do not divide": lambda: hvd.alltoall(x),
            "more than the 4 rows": lambda: hvd.alltoall(x, [2, 2, 2]),
            "needs received_splits": lambda: jax.jit(lambda: hvd.alltoall(x, [1, 1, 2]))(),
            "cannot be traced": lambda: jax.jit(lambda s: hvd.alltoall(x, s))(np.ones(3, int)),
            "do not add up": lambda: hvd.reducescatter(x, splits=[1, 1, 1]),
        }
        for message, mistake in mistakes.items():
            if hvd.rank() == 1:
                with pytest.raises(hvd.UsageError, match=message):
                    mistake()
            else:
                with pytest.raises(hvd.MismatchError, match=f"rank 1 could not.*{message}"):
                    hvd.allreduce(x)
        with pytest.raises(hvd.UsageError, match="cannot be compiled"):
            jax.jit(hvd.join)()
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(hvd.allreduce, [x], [x])

    job.run(check)


def test_compiling_for_an_unknown_platform_is_refused(job):
    def check():
        with pytest.raises(hvd.UsageError, match="cannot be compiled for oneapi"):
            jax.jit(hvd.allreduce).trace(1.0).lower(lowering_platforms=("oneapi",))

    job.run(check)


def test_handlers_refuse_malformed_calls(job):
    def check():
        def run(result_rows=2, **attributes):
            shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in ((), (result_rows,))]
            call = jax.ffi.ffi_call("roundel_allreduce", shapes, has_side_effect=True)
            return jax.block_until_ready(call(np.float32(7), jnp.ones(2), **attributes))

        token, result = run(op=np.int64(hvd.Sum))
        assert (token, list(result)) == (0, [3, 3])
        for message, arguments in {
            "no attribute 'root'": {"root": np.int64(0)},
            "'op' has the wrong type": {"op": np.int32(hvd.Max)},
            "256 is out of range": {"op": np.int64(256)},
            r"compiled as float32\[1\]": {"result_rows": 1},
        }.items():
            with pytest.raises(jax.errors.JaxRuntimeError, match=message):
                run(**(arguments if hvd.rank() == 1 else {}))

    job.run(check)
