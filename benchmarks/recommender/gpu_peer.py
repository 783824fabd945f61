"""DLRM or DCNv2 in PyTorch, with bf16, `torch.compile`, fused optimizers and sparse gradients.

Usage: gpu_peer.py NETWORK DEVICE ROWS BATCH STEPS SPANS. It prints times as the trainer does.
Batches lie on the device beforehand, so it pays nothing for its input.
"""

import sys
import time
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from shapes import CASES, GPU_ALPHA, NUMERICAL, cardinalities
from torch import nn

CASE = CASES["default"]
CROSS_LAYERS, PROJECTION = 3, 512
BATCHES = 8


def aligned(values: Any) -> Any:
    """Tensor cores need widths that are multiples of 8."""
    return nn.functional.pad(values, (0, -values.shape[-1] % 8))


def mlp(inputs: int, widths: Sequence[int]) -> Any:
    shapes = pairwise((inputs + -inputs % 8, *widths))
    return nn.Sequential(*(layer for shape in shapes for layer in (nn.Linear(*shape), nn.ReLU())))


def dense_part(is_cross: bool, tables: int) -> tuple[Callable[..., Any], list[Any]]:
    """The loss as a function of a batch, and its parameters."""
    joined = (tables + 1) * CASE.width
    bottom = mlp(NUMERICAL, CASE.bottom)
    top = mlp(joined if is_cross else CASE.interaction_width, CASE.top)[:-1]
    crosses = nn.ModuleList(
        nn.Sequential(nn.Linear(joined, PROJECTION, bias=False), nn.Linear(PROJECTION, joined))
        for _ in range(CROSS_LAYERS if is_cross else 0)
    )
    left, right = torch.tril_indices(tables + 1, tables + 1, -1)
    triangle = left * (tables + 1) + right

    def loss(numerical: Any, embeddings: Any, labels: Any) -> Any:
        z = bottom(aligned(numerical))
        vectors = torch.cat([z[:, None], embeddings.to(z.dtype)], 1)
        if is_cross:
            x = first = vectors.flatten(1)
            for cross in crosses:
                x = first * cross(x) + x
        else:
            x = torch.cat([z, torch.bmm(vectors, vectors.mT).flatten(1)[:, triangle]], 1)
        return nn.functional.binary_cross_entropy_with_logits(top(aligned(x))[:, 0], labels)

    return torch.compile(loss), list(nn.ModuleList([bottom, crosses, top]).parameters())


def draw_ids(rows: Sequence[int], batch: int) -> Any:
    """[batches, samples, tables], as rows of all tables in one."""
    limits = torch.tensor(rows)
    uniform = torch.rand(BATCHES, batch, len(rows), dtype=torch.float64)
    ids = (uniform * ((limits + 1.0) ** (1 - GPU_ALPHA) - 1) + 1) ** (1 / (1 - GPU_ALPHA))
    return torch.minimum(ids.long(), limits) - 1 + torch.tensor([0, *accumulate(rows[:-1])])


def main() -> None:
    network, device = sys.argv[1:3]
    most_rows, batch, steps, spans = map(int, sys.argv[3:])
    torch.set_default_device(device)
    is_cross, rows = network == "dcnv2", cardinalities(most_rows)
    weights = torch.empty(sum(rows), CASE.width).uniform_(-0.01, 0.01)
    tables = nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    loss_of, parameters = dense_part(is_cross, len(rows))
    optimizers = [
        (torch.optim.Adam if is_cross else torch.optim.SGD)(parameters, lr=1e-4, fused=True),
        (torch.optim.SparseAdam if is_cross else torch.optim.SGD)([tables.weight], lr=1e-4),
    ]
    ids, numerical = draw_ids(rows, batch), torch.rand(BATCHES, batch, NUMERICAL)
    labels = torch.rand(BATCHES, batch).round()

    for span in range(spans):
        start = time.perf_counter()
        for step in range(span * steps, (span + 1) * steps):
            index = step % BATCHES
            with torch.autocast(device, torch.bfloat16):
                loss = loss_of(numerical[index], tables(ids[index]), labels[index])
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        last_loss = loss.item()  # It waits for the device.
        milliseconds = (time.perf_counter() - start) / steps * 1e3
        print(f"step={step + 1}, step_time={milliseconds:.3f}, loss={last_loss:.6f}")


if __name__ == "__main__":
    main()
