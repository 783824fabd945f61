"""What the common tests ask of PyTorch. Only ranks import this."""

from unittest import mock

import torch

import roundel
from roundel.torch import embedding as dmp
from tests.python.embedding import kit

EXAMPLE = "pytorch_dlrm.py"


def as_on_a_gpu():
    """Within this, batches are looked up by the framework's own operations."""
    layer = dmp.DistributedEmbedding
    return mock.patch.object(layer, "_look_up_on_host", layer._look_up_on_device)


def table(rows, width, combiner=None):
    return dmp.Embedding(rows, width, combiner=combiner, sparse=rows > 10)


def seed(value):
    torch.manual_seed(value)


def held_by(layer):
    return [each.numel() for each in layer.parameters()]


def call(layer, ids):
    return [each.detach().numpy() for each in layer([torch.as_tensor(each) for each in ids])]


def convert(each, samples):
    if each.form == "ragged":
        values, lengths = map(torch.from_numpy, kit.as_ragged(samples))
        return values, lengths.cumsum(0) - lengths
    if each.form == "sparse":
        indices, values, shape = kit.as_sparse(samples)
        return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=True)
    return torch.from_numpy(kit.as_dense(each, samples)).int()


def loss_of(outputs, vectors, targets, samples):
    terms = [output @ vector for output, vector in zip(outputs, vectors, strict=True)]
    predictions = sum(term.flatten(1).sum(1) if term.dim() > 1 else term for term in terms)
    return (predictions - torch.from_numpy(targets)).square().sum() * roundel.size() / samples


def train(layer, inputs, vectors, dp_input, samples):
    """Returns the first outputs and the last vectors."""
    vectors = [torch.nn.Parameter(torch.tensor(each)) for each in vectors]
    parameters = [*layer.parameters(), *vectors]
    dmp.broadcast_variables(parameters)
    optimizer = dmp.DistributedOptimizer(torch.optim.SGD(parameters, kit.RATE))
    history = []
    for step in range(kit.STEPS):
        ids, targets = kit.batch_of(inputs, step, samples)
        optimizer.zero_grad()
        history.append(layer(kit.own_ids(layer, inputs, ids, convert, dp_input)))
        loss_of(history[-1], vectors, targets[kit.own_samples(samples)], samples).backward()
        optimizer.step()
    return [[each.detach().numpy() for each in part] for part in (history[0], vectors)]


def descend(layer, ids):
    """A step of SGD at the rate 1 on the sum of the outputs."""
    optimizer = dmp.DistributedOptimizer(torch.optim.SGD(layer.parameters(), 1.0))
    sum(each.sum() for each in layer([torch.as_tensor(each) for each in ids])).backward()
    optimizer.step()
