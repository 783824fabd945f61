"""Trains a small DLRM on made-up clicks, with its tables sharded over the ranks.

roundel run -np 2 python examples/pytorch_dlrm.py
"""

import argparse

import torch
from torch import Tensor, nn

import roundel.torch as hvd
from roundel.torch import embedding as dmp

ROWS = (50_000, 300, 40, 12)
WIDTH, NUMERICALS, IDS_PER_SAMPLE, BATCH = 16, 4, 2, 256


class Dlrm(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tables = dmp.DistributedEmbedding(
            [dmp.Embedding(rows, WIDTH, combiner="sum", sparse=True) for rows in ROWS],
            strategy="memory_balanced",
            row_slice_threshold=500_000,
            data_parallel_threshold=200,
        )
        self.bottom = nn.Sequential(nn.Linear(NUMERICALS, WIDTH), nn.ReLU())
        pairs = len(ROWS) * (len(ROWS) + 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, numericals: Tensor, ids: list[Tensor]) -> Tensor:
        bottom = self.bottom(numericals)
        vectors = torch.stack([bottom, *self.tables(ids)], dim=1)
        rows, columns = torch.tril_indices(len(ROWS) + 1, len(ROWS) + 1, offset=-1)
        pairs = (vectors @ vectors.mT)[:, rows, columns]
        return self.top(torch.cat([bottom, pairs], dim=1))[:, 0]


def make_batch() -> tuple[Tensor, list[Tensor], Tensor]:
    """Whether a sample is a click depends on a numerical and on the ids of the third table."""
    numericals = torch.randn(BATCH, NUMERICALS)
    ids = [torch.randint(rows, (BATCH, IDS_PER_SAMPLE)) for rows in ROWS]
    return numericals, ids, 0.3 * numericals[:, 0] + ids[2].sin().sum(dim=1) > 0


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small DLRM with sharded tables.")
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    hvd.init()
    torch.manual_seed(hvd.rank())
    model = Dlrm()
    dmp.broadcast_variables(model.state_dict(), root_rank=0)
    optimizer = dmp.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1.0))

    for step in range(steps):
        numericals, ids, clicks = make_batch()
        optimizer.zero_grad()
        logits = model(numericals, ids)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks.float())
        loss.backward()
        optimizer.step()
        if step % 50 == 0 and hvd.rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    numericals, ids, clicks = make_batch()
    with torch.no_grad():
        accuracy = hvd.allreduce(((model(numericals, ids) > 0) == clicks).float().mean()).item()
    tables = model.tables.get_weights()
    if hvd.rank() == 0:
        print(f"accuracy {accuracy:.3f} with tables of {[table.shape for table in tables]}")


if __name__ == "__main__":
    main()
