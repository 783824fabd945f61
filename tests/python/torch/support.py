"""Trains on two ranks, and for reference in one process on both ranks' batches."""

import inspect

import pytest
import torch
from torch import nn

import roundel.torch as hvd

RANKS = (0, 1)

needs_cpu_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales losses on CUDA only"
)


def on_ranks(body):
    """Makes a test of a function that every rank of the `job` fixture runs."""

    def test(job, **arguments):
        job.run(body, **arguments)

    job = inspect.Parameter("job", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([job, *inspect.signature(body).parameters.values()])
    return test


def noise(*shape, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(hash(seed))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def batch(step, ranks, shape=(4,), dtype=torch.float64):
    return torch.cat([noise(3, *shape, seed=(step, rank), dtype=dtype) for rank in ranks])


def network(seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).to(dtype)


def loss_of(model, step, ranks):
    inputs = batch(step, ranks, dtype=next(model.parameters()).dtype)
    return (model(inputs) - inputs.sin()).square().mean()


def joined_loss(model, step, ranks, active):
    """The mean over `ranks`, of which only the `active` have a batch. It may reach no parameter."""
    losses = [loss_of(model, step, [rank]) for rank in ranks if rank in active]
    return sum(losses, torch.zeros((), requires_grad=True)) / len(ranks)


def take_steps(model, optimizer, ranks, steps=range(4), loss=loss_of):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, ranks).backward()
        optimizer.step()
    return model


def distribute(optimizer, model, **options):
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_trains_like_one_process(train, tolerance=1e-10):
    """`train(ranks, wrap)` returns a model that has learnt from the data of `ranks`."""
    expected = train(RANKS, lambda optimizer, model, **options: optimizer)
    actual = train((hvd.rank(),), distribute)
    hvd.check_replicas(actual)
    torch.testing.assert_close(
        actual.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance
    )
