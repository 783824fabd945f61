import numpy as np
import pytest

import roundel
from harness import Job, launch, python_with
from tests.python.engine.replicas.loops import expect_drift, on_ranks, switch_off, train

in_every_mode = pytest.mark.parametrize("mode", ["eager", "jit", "accelerator"])


@pytest.fixture(scope="module")
def job():
    with Job(2, env={"JAX_PLATFORMS": "cpu"}, framework="jax") as ranks:
        yield ranks


def compile_for_an_accelerator(function, *arguments):
    """With the rule that a GPU or TPU gets."""
    import jax
    from jax.interpreters import mlir

    from roundel.jax import _replica_watch as watch

    mlir.register_lowering(watch._primitive, watch._lower_to_callback, "cpu", cacheable=False)
    try:
        return jax.jit(function).lower(*arguments).compile()
    finally:
        mlir.register_lowering(watch._primitive, watch._lower, "cpu")


class Model:
    def __init__(self, mode, seed=0, rate=0.05, with_params=True, wrap=None, **options):
        import jax
        import jax.numpy as jnp
        import optax

        import roundel.jax as hvd

        random = np.random.default_rng(seed)
        self.params = {
            "table": jnp.asarray(random.normal(size=(3000, 4)), jnp.float32),
            "head": {"kernel": jnp.asarray(random.normal(size=(4, 2)), jnp.float32)},
            "phase": jnp.ones(2, jnp.complex64),
        }
        if with_params:
            self.params["mean"] = jnp.zeros(2)
        optimizer = (wrap or hvd.DistributedOptimizer)(optax.sgd(rate), **options)
        self.state = optimizer.init(self.params)

        def loss(params, ids):
            outputs = params["table"][ids] @ params["head"]["kernel"] * abs(params["phase"])
            return jnp.square(outputs - 1).mean(), outputs.mean(0)

        differentiate = jax.jit(jax.grad(loss, has_aux=True))

        def step(params, state, ids):
            gradients, mean = differentiate(params, ids)
            updates, state = optimizer.update(gradients, state, params if with_params else None)
            params = optax.apply_updates(params, updates)
            if with_params:
                params["mean"] = 0.9 * params["mean"] + 0.1 * mean  # Each rank has its own.
            return params, state

        self.function = step if mode == "eager" else jax.jit(step)
        if mode == "accelerator":
            ids = np.zeros(2, np.int32)
            self.function = compile_for_an_accelerator(step, self.params, self.state, ids)

    def step(self, index):
        import roundel.jax as hvd

        ids = np.array([index % 7, hvd.rank()], np.int32)
        try:
            params, state = self.function(self.params, self.state, ids)
        finally:
            hvd.synchronize()
        self.params, self.state = params, state


@in_every_mode
@on_ranks
def test_a_late_broadcast_and_statistics_are_spared_but_one_row_is_not(mode):
    import roundel.jax as hvd

    model = Model(mode, seed=hvd.rank())

    def step(index):
        model.step(index)
        if index == 0:
            model.params = hvd.broadcast_parameters(model.params)
        if index == 40:
            model.params["table"] = model.params["table"].at[2000].add(0.01 * hvd.rank())

    expect_drift(step, "params['table']' on rank 1", "elements 7168 to 8191", "1 of 4", since=40)


@pytest.mark.parametrize("with_params", [True, False])
@pytest.mark.parametrize("mode", ["eager", "jit"])
class TestWithAndWithoutParams:
    @staticmethod
    @on_ranks
    def test_a_forgotten_broadcast(mode, with_params):
        expect_drift(Model(mode, roundel.rank(), with_params=with_params).step, "on rank 1")

    @staticmethod
    @on_ranks
    def test_a_learning_rate_of_its_own(mode, with_params):
        expect_drift(Model(mode, 0, 0.05 + 0.01 * roundel.rank(), with_params).step, "on rank 1")


@on_ranks
def test_a_broadcast_after_init_is_enough_without_params():
    import roundel.jax as hvd

    model = Model("jit", hvd.rank(), with_params=False)
    model.step(0)
    model.params = hvd.broadcast_parameters(model.params)
    train(model.step)


@on_ranks
def test_accumulated_passes():
    expect_drift(Model("jit", roundel.rank(), backward_passes_per_step=8).step)


@on_ranks
def test_the_reduction_in_a_chain():
    import optax

    import roundel.jax as hvd

    def chain(optimizer):
        return optax.chain(hvd.allreduce_gradients(), optimizer)

    expect_drift(Model("jit", rate=0.05 + 0.01 * hvd.rank(), wrap=chain).step)


@on_ranks
def test_an_update_can_be_differentiated_mapped_and_scanned():
    import jax
    import jax.numpy as jnp
    import optax

    import roundel.jax as hvd

    optimizer = hvd.DistributedOptimizer(optax.sgd(0.25))

    def descend(weight):
        def step(weight, _):
            return weight + optimizer.update(2 * weight, optimizer.init(weight), weight)[0], None

        return jax.lax.scan(step, step(weight, None)[0], length=2)[0]

    for run in (lambda function: function), jax.jit:
        assert run(jax.vmap(jax.grad(descend)))(jnp.ones(2)).tolist() == [0.125, 0.125]


@on_ranks
def test_the_switch():
    switch_off()
    train(Model("jit", seed=roundel.rank()).step, 25)


@on_ranks
def test_missed_steps_need_a_broadcast():
    import roundel.jax as hvd

    model = Model("jit")
    for extra, broadcasts in (3, True), (0, False):
        train(model.step, 2 + extra * hvd.rank())
        last = hvd.join()
        if broadcasts:
            model.params = hvd.broadcast_parameters(model.params, last)
    hvd.shutdown()
    hvd.init()
    train(model.step, 2 + hvd.rank())
    if hvd.join() != hvd.rank():
        with pytest.raises(hvd.MismatchError, match=r"root_rank=join\(\)"):
            hvd.shutdown()
    hvd.shutdown()


def test_a_job_fails_if_a_rank_exits_with_missed_steps():
    script = """if True:
        import jax.numpy as jnp, optax, roundel.jax as hvd
        hvd.init()
        optimizer, params = hvd.DistributedOptimizer(optax.sgd(0.1)), jnp.ones(2)
        for _ in range(1 + hvd.rank()):
            params += optimizer.update(params, optimizer.init(params), params)[0]
        hvd.join()
    """
    done = launch(2, python_with("jax"), "-c", script, env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode != 0
    assert "missed steps while it waited in join()" in done.stderr
