"""Trains with a sharded optimizer, and for reference with the plain one in one process."""

import functools

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from tests.python.torch.support import (
    distribute,
    take_steps,
)

FUSED = {
    "SGD": ("SGD", {"lr": 0.05}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "Nesterov": ("SGD", {"lr": 0.002, "momentum": 0.8, "nesterov": True, "maximize": True}),
    "Adam": ("Adam", {"lr": 0.01, "eps": 1e-4, "betas": (0.8, 0.95), "weight_decay": 0.1}),
    "AdamW": ("AdamW", {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.5}),
}
UNFUSED = {
    "AMSGrad": ("Adam", {"lr": 0.01, "eps": 1e-4, "amsgrad": True}),
    "RMSprop": ("RMSprop", {"lr": 0.001, "eps": 1e-3, "momentum": 0.5, "centered": True}),
    "Adagrad": ("Adagrad", {"lr": 0.01, "eps": 1e-3, "initial_accumulator_value": 0.2}),
    "NAdam": ("NAdam", {"lr": 0.01, "eps": 1e-4}),
    "ASGD": ("ASGD", {"lr": 0.05}),
}
OPTIMIZERS = FUSED | UNFUSED
# Older versions have it on CUDA only.
PYTORCHS_FUSED = {"PyTorch's fused Adam": ("Adam", {"lr": 0.01, "eps": 1e-4, "fused": True})}
one_of_each = pytest.mark.parametrize("kind", ["AdamW", "NAdam"])

shard = functools.partial(distribute, sharded=True)


def network(seed=0, dtype=torch.float32):
    """Its middle weights are cut among the ranks, and the other parameters stay whole."""
    torch.manual_seed(seed)
    layers = nn.Linear(4, 70), nn.Tanh(), nn.Linear(70, 61), nn.Tanh(), nn.Linear(61, 4)
    return nn.Sequential(*layers).to(dtype)


def make(kind, parameters):
    name, options = (OPTIMIZERS | PYTORCHS_FUSED)[kind]
    return getattr(torch.optim, name)(parameters, **options)


def plain(optimizer, model, **options):
    return optimizer


def everybody():
    return tuple(range(hvd.size()))


def started(kind, wrap, steps=3, dtype=torch.float32):
    model = network(dtype=dtype)
    optimizer = wrap(make(kind, model.parameters()), model)
    take_steps(model, optimizer, everybody() if wrap is plain else [hvd.rank()], range(steps))
    return model, optimizer


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_training(actual, expected):
    """Each is a model and its optimizer."""
    hvd.check_replicas(actual[0])
    assert_close(actual[0].state_dict(), expected[0].state_dict())
    states = [
        {number: state for number, state in each[1].state_dict()["state"].items() if has_any(state)}
        for each in (actual, expected)
    ]
    assert_close(*states)


def has_any(state):
    return any(value is not None for value in state.values())


def assert_trains_like_one_process(train):
    """`train(ranks, wrap)` returns a model that has learnt from `ranks`, and its optimizer."""
    assert_same_training(train((hvd.rank(),), shard), train(everybody(), plain))
