"""A PyTorch step: alone, with `DistributedOptimizer`, DistributedDataParallel or FSDP2."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from workloads import training
from workloads.libraries import HorovodApi, Library
from workloads.workload import Workload


def _layers(model: str) -> list[Any]:
    if model == "conv":
        return [
            nn.Conv2d(1, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64 * 12 * 12, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        ]
    layers = []
    if model in training.STACKS:
        n_layers, units = training.STACKS[model]
        for _ in range(n_layers):
            layers += [nn.Linear(units, units), nn.ReLU()]
    else:
        for _ in range(training.DEEP_LAYERS):
            units = training.DEEP_UNITS
            layers += [nn.Linear(units, units), nn.LayerNorm(units)]
    return layers


def empty_step(library: HorovodApi, model: str, checked: bool) -> Workload:
    """An allreduce of one number, with or without the check of the model's replicas."""
    from roundel.torch.replica_watch import ReplicaWatch

    torch.manual_seed(0)
    parameters = list(nn.Sequential(*_layers(model)).parameters())
    watch = ReplicaWatch(library.hvd.global_process_set)
    number = torch.zeros(())

    def call() -> None:
        library.hvd.allreduce_(number)
        if checked:
            watch.count_step(parameters, {})

    return Workload(call, payload_bytes=4)


def step(library: Library, model: str, together: bool, rows: int = 64) -> Workload:
    torch.manual_seed(0)
    network = nn.Sequential(*_layers(model))
    parameters = list(network.parameters())
    optimizer = torch.optim.SGD(parameters, lr=training.LEARNING_RATE)
    if together and isinstance(library, HorovodApi):
        optimizer = library.hvd.DistributedOptimizer(optimizer, network.named_parameters())
    elif together:
        network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)

    inputs, targets = map(torch.from_numpy, training.batch(model, library.rank, rows))
    loss = nn.functional.mse_loss
    if model == "conv":
        inputs, loss = inputs.unsqueeze(1), nn.functional.cross_entropy

    def call() -> None:
        optimizer.zero_grad()
        loss(network(inputs), targets).backward()
        optimizer.step()

    call()
    return Workload(
        call,
        payload_bytes=4 * sum(parameter.numel() for parameter in parameters),
        fingerprint=lambda: training.fingerprint(each.detach().numpy() for each in parameters),
    )


def _adamw_network(model: str, rank: int) -> tuple[Any, Any, Any]:
    """With its inputs and targets."""
    torch.manual_seed(0)
    if model == "transformer":
        layers, width, heads, tokens = training.TRANSFORMER
        blocks = (
            nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
            for _ in range(layers)
        )
        network = nn.Sequential(*blocks)
        torch.manual_seed(rank)
        return network, torch.randn(1, tokens, width), torch.randn(1, tokens, width)
    network = nn.Sequential(*_layers(model))
    inputs, targets = map(torch.from_numpy, training.batch(model, rank, 64))
    return network, inputs, targets


def adamw_step(library: Library, model: str, way: str) -> Workload:
    """`way` is alone, together, sharded, or zero for PyTorch's own sharding."""
    network, inputs, targets = _adamw_network(model, library.rank)
    parameters = list(network.parameters())
    options = {"lr": training.ADAMW_RATE, "fused": True}
    optimizer = holder = torch.optim.AdamW(parameters, **options)
    if way == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
        optimizer = ZeroRedundancyOptimizer(
            parameters, torch.optim.AdamW, parameters_as_bucket_view=True, **options
        )
        holder = optimizer.optim
    elif way != "alone":
        assert isinstance(library, HorovodApi)
        optimizer = library.hvd.DistributedOptimizer(
            optimizer, network.named_parameters(), sharded=way == "sharded"
        )

    def call() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(network(inputs), targets).backward()
        optimizer.step()

    call()
    kept = (each for state in holder.state.values() for each in state.values())
    return Workload(
        call,
        payload_bytes=4 * sum(parameter.numel() for parameter in parameters),
        fingerprint=lambda: training.fingerprint(each.detach().numpy() for each in parameters),
        state_bytes=sum(each.untyped_storage().nbytes() for each in kept),
    )


def fsdp2_step(library: Library, together: bool) -> Workload:
    """The transformer with fused AdamW. Together, each of its layers is sharded by itself."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    network, inputs, targets = _adamw_network("transformer", library.rank)
    if together:
        mesh = init_device_mesh("cpu", (library.size,))
        for module in (*network, network):
            fully_shard(module, mesh=mesh)
    parameters = list(network.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=training.ADAMW_RATE, fused=True)

    def call() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(network(inputs), targets).backward()
        optimizer.step()

    def fingerprint() -> str:
        whole = (each.full_tensor() if together else each for each in parameters)
        return training.fingerprint(each.detach().numpy() for each in whole)

    call()
    return Workload(call, 4 * sum(each.numel() for each in parameters), fingerprint=fingerprint)
