"""The check of replicas, on every route."""

import pytest
import torch

import roundel.torch as hvd
from roundel.errors import MismatchError
from roundel.torch.replica_watch import ReplicaWatch
from tests.python.transport.device import routes
from tests.python.transport.device.routes import leaves_idle, on_routes


@on_routes(*routes.EVERY_ROUTE, ranks=[2, 4])
@leaves_idle("ipc", "nccl")
def test_equal_weights_are_spared_and_one_row_is_found(gpu, rank):
    values = torch.randn(701, 9, generator=torch.Generator().manual_seed(0))
    table = gpu.send(values).requires_grad_()
    watch = ReplicaWatch(hvd.global_process_set)

    def train():
        for _ in range(100):
            hvd.barrier()
            watch.count_step([table], {id(table): "table"})
            table.detach()[0].cpu()  # These steps are empty, so the host would run far ahead.

    train()
    table.detach()[700].add_(0.01 if rank == 1 else 0)
    with pytest.raises(MismatchError, match=r"'table' on rank 1 .* elements 6144 to 6308"):
        train()
