from harness import Job
from private_names import missing_in, refusal, rename


def test_the_listed_names_are_present(job):
    assert job.run(missing_in, "jax") == [{}] * 3


def without_names():
    rename("optax", "update_fns")
    import importlib

    import jax.numpy as jnp
    import optax
    from jax._src import effects

    kept = vars(effects).pop("ordered_effects")
    with refusal("a collective", "ordered_effects", "jax"):
        importlib.import_module("roundel.jax")
    effects.ordered_effects = kept
    import roundel.jax as hvd

    assert hvd.allreduce(jnp.float32(hvd.rank())) == 0.5
    # It would not see that the clip comes first.
    optimizer = optax.chain(optax.clip(1), hvd.DistributedOptimizer(optax.sgd(1)))
    weights = jnp.ones(1)
    with refusal("DistributedOptimizer", "update_fns", "optax"):
        optimizer.update(weights, optimizer.init(weights), weights)


def test_a_lost_name_stops_its_feature_and_no_other():
    with Job(ranks=2, env={"JAX_PLATFORMS": "cpu"}, framework="jax") as job:
        job.run(without_names)
