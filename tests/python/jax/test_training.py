"""Three ranks must take the steps that plain Optax takes in one process on the joined batch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import roundel.jax as hvd
from harness import ROOT, launch, python_with

# [step, rank, sample, feature]
DATA = np.random.default_rng(0).normal(size=(6, 3, 4, 5)).astype(np.float32)


def loss_of(params, batch):
    return ((jnp.tanh(batch[:, 1:] @ params["w"]) + params["b"] - batch[:, 0]) ** 2).mean()


def train(optimizer, batches, compiled=True):
    def step(params, state, batch):
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, state = optax.with_extra_args_support(optimizer).update(
            gradients, state, params, value=loss
        )
        return optax.apply_updates(params, updates), state

    params = {"w": np.linspace(-1, 1, 4, dtype=np.float32), "b": np.float32(0.5)}
    state = optimizer.init(params)
    step = jax.jit(step) if compiled else step
    for batch in batches:
        params, state = step(params, state, batch)
    return params, state


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), actual, expected)


def test_optimizers_match_one_process(job):
    def check():
        clipped = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.1))
        steered = optax.polyak_sgd(0.5)
        sgd = optax.sgd(0.1, momentum=0.9)
        for plain, distributed in [
            (clipped, hvd.DistributedOptimizer(clipped, gradient_predivide_factor=4)),
            (steered, hvd.DistributedOptimizer(steered)),
            (
                optax.chain(optax.scale(3), sgd),
                optax.chain(hvd.allreduce_gradients(op=hvd.Sum), sgd),
            ),
        ]:
            params, state = train(distributed, DATA[:, hvd.rank()])
            expected_params, expected_state = train(plain, DATA.reshape(6, -1, 5))
            assert_close(params, expected_params)
            assert_close(state, expected_state)
            hvd.check_replicas((params, state))

    job.run(check)


@pytest.mark.parametrize(("compiled", "average"), [(True, True), (False, False)])
def test_accumulation_matches_larger_batches(job, compiled, average):
    def check():
        sgd = optax.sgd(0.1, momentum=0.9)
        distributed = hvd.DistributedOptimizer(
            sgd, backward_passes_per_step=2, average_aggregated_gradients=average
        )
        # A pass that ends no step must not communicate, or this fifth one would wait for ever.
        passes = 5 if hvd.rank() == 0 else 4
        params, state = train(distributed, DATA[:passes, hvd.rank()], compiled)
        plain = optax.chain(optax.scale(1 if average else 2), sgd)
        assert_close(params, train(plain, DATA[:4].reshape(2, -1, 5))[0])
        assert state.passes == passes % 2

    job.run(check)


def test_an_overflow_on_one_rank_skips_the_step_on_all(job):
    def check():
        batches = DATA[:3].copy()
        batches[1, 2, 0, 0] = np.inf
        optimizer = hvd.DistributedOptimizer(optax.apply_if_finite(optax.sgd(0.1), 5))
        expected = train(optax.sgd(0.1), DATA[[0, 2]].reshape(2, -1, 5))[0]
        assert_close(train(optimizer, batches[:, hvd.rank()])[0], expected)

    job.run(check)


def test_decisions_by_one_ranks_gradients_are_refused(job):
    def check():
        clip, sgd = optax.clip_by_global_norm(0.5), optax.sgd(0.1)
        distributed = hvd.DistributedOptimizer(sgd)
        accumulating = hvd.DistributedOptimizer(sgd, backward_passes_per_step=2)
        for optimizer, remedy in [
            (optax.chain(clip, distributed), "chain"),
            (optax.chain(optax.clip(1), hvd.allreduce_gradients(), sgd), "chain"),
            (optax.named_chain(("clip", clip), ("step", accumulating)), "chain"),
            (optax.apply_if_finite(distributed, 5), "apply_if_finite"),
        ]:
            for compiled in True, False:
                with pytest.raises(ValueError, match=rf"DistributedOptimizer\(optax.{remedy}"):
                    train(optimizer, DATA[:, hvd.rank()], compiled)

        double, reduce = optax.scale(2), hvd.allreduce_gradients()
        expected = train(optax.chain(double, clip, sgd), DATA.reshape(6, -1, 5))[0]
        links = {"double": double, "reduce": reduce, "clip": clip, "step": sgd}
        for optimizer in optax.chain(*links.values()), optax.named_chain(*links.items()):
            assert_close(train(optimizer, DATA[:, hvd.rank()])[0], expected)

    job.run(check)


def test_adasum_combines_the_updates(job):
    def check():
        # Adasum adds orthogonal vectors, and Adam's first update is the gradient's sign.
        optimizer = hvd.DistributedOptimizer(optax.adam(1.0), op=hvd.Adasum)
        gradients = jnp.eye(3)[hvd.rank()] * 5
        updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(gradients))
        assert_allclose(updates, [-1, -1, -1], rtol=1e-4)

    job.run(check)


def test_unusable_optimizer_settings_are_refused():
    sgd = optax.sgd(0.1)
    for message, mistake in {
        "Optax transformation": lambda: hvd.DistributedOptimizer(optax.sgd),
        "positive integer": lambda: hvd.DistributedOptimizer(sgd, backward_passes_per_step=0),
        "op != Average": lambda: hvd.allreduce_gradients(op=hvd.Sum, gradient_predivide_factor=2),
        "must be positive": lambda: hvd.allreduce_gradients(gradient_predivide_factor=0),
        "line search": lambda: hvd.DistributedOptimizer(sgd).update(1.0, (), value_fn=abs),
    }.items():
        with pytest.raises(hvd.UsageError, match=message):
            mistake()


@pytest.mark.long
def test_the_example_learns():
    arguments = ["--epochs", 2, "--samples", 1024, "--batch-size", 16]
    example = ROOT / "examples/jax_mnist.py"
    done = launch(2, python_with("jax"), example, *arguments, env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"epoch 2: loss \S+, test accuracy (\S+)", done.stdout)[1]) > 0.7
