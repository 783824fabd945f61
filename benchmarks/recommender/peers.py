"""One peer or roof, which steps for ever and prints each step's time as the trainer does.

Usage: peers.py PEER CASE ROWS. Batches are drawn beforehand, so a peer pays nothing for its input.
"""

import ctypes
import ctypes.util
import os
import sys
import time
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from shapes import ALPHA, BATCH, CASES, NUMERICAL, Case, cardinalities

Step = Callable[[int], None]
# Given a batch's number, they return each table's [samples, width] and apply their gradients.
Tables = tuple[Callable[[int], Any], Callable[[], None]]
BATCHES = 16
random = np.random.default_rng(0)


def draw_ids(case: Case, rows: Sequence[int]) -> NDArray[np.int64]:
    """[batches, tables, samples, hotness]."""
    limits = np.array(rows)[:, None, None]
    uniform = random.random((BATCHES, len(rows), BATCH, case.hotness))
    ids = (uniform * ((limits + 1) ** (1 - ALPHA) - 1) + 1) ** (1 / (1 - ALPHA))
    return np.asarray(np.minimum(ids.astype(np.int64), limits) - 1)


def one_table(case: Case, rows: Sequence[int]) -> Tables:
    """All tables in one, so that a single lookup yields the interaction's input."""
    ids = draw_ids(case, rows) + np.cumsum([0, *rows[:-1]])[:, None, None]
    batches = torch.from_numpy(ids).transpose(1, 2).flatten(1, 2).contiguous()
    weights = torch.empty(sum(rows), case.width).uniform_(-0.01, 0.01)
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", sparse=True)
    return (lambda i: [bag(batches[i]).view(BATCH, -1, case.width)]), sparse_update(case, [bag])


def separate_tables(case: Case, rows: Sequence[int]) -> Tables:
    batches = torch.from_numpy(draw_ids(case, rows))
    bags = [
        torch.nn.EmbeddingBag.from_pretrained(
            torch.empty(n, case.width).uniform_(-0.01, 0.01), freeze=False, mode="sum", sparse=True
        )
        for n in rows
    ]

    def look_up(index: int) -> Any:
        return [bag(ids)[:, None] for bag, ids in zip(bags, batches[index], strict=True)]

    return look_up, sparse_update(case, bags)


def sparse_update(case: Case, bags: Sequence[Any]) -> Callable[[], None]:
    kind = torch.optim.SparseAdam if case.adam else torch.optim.SGD
    optimizer = kind([bag.weight for bag in bags], lr=case.rate)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return update


def torchrec_tables(case: Case, rows: Sequence[int]) -> Tables:
    """FBGEMM's batched tables, whose optimizer runs inside the backward pass.

    They have no Adam on CPUs. Adagrad stands in, and has one moment fewer to update.
    """
    import torchrec  # type: ignore[import-not-found]
    from torchrec.modules import fused_embedding_modules  # type: ignore[import-not-found]

    names = [f"feature_{index}" for index in range(len(rows))]
    tables = fused_embedding_modules.FusedEmbeddingBagCollection(
        [
            torchrec.EmbeddingBagConfig(n, case.width, name=name, feature_names=[name])
            for name, n in zip(names, rows, strict=True)
        ],
        optimizer_type=torch.optim.Adagrad if case.adam else torch.optim.SGD,
        optimizer_kwargs={"lr": case.rate},
        device=torch.device("cpu"),
    )
    offsets = torch.arange(len(rows) * BATCH + 1) * case.hotness
    batches = [
        torchrec.KeyedJaggedTensor(names, ids.flatten(), offsets=offsets)
        for ids in torch.from_numpy(draw_ids(case, rows))
    ]
    return (lambda i: [tables(batches[i]).values().view(BATCH, -1, case.width)]), lambda: None


def dlrm(case: Case, tables: Tables, features: int) -> Step:
    def mlp(*widths: int) -> Any:
        pairs = [(torch.nn.Linear(*shape), torch.nn.ReLU(True)) for shape in pairwise(widths)]
        return torch.nn.Sequential(*(layer for pair in pairs for layer in pair))

    look_up, update_tables = tables
    bottom, top = mlp(NUMERICAL, *case.bottom), mlp(case.interaction_width, *case.top)[:-1]
    kind = torch.optim.Adam if case.adam else torch.optim.SGD
    optimizer = kind([*bottom.parameters(), *top.parameters()], lr=case.rate, fused=True)
    left, right = torch.tril_indices(features + 1, features + 1, -1)
    triangle = (left * (features + 1) + right).expand(BATCH, -1)
    numerical = torch.rand(BATCHES, BATCH, NUMERICAL)
    labels = torch.rand(BATCHES, BATCH, 1).round()

    def step(index: int) -> None:
        z = bottom(numerical[index])
        vectors = torch.cat([z[:, None], *look_up(index)], 1)
        pairs = torch.bmm(vectors, vectors.mT).flatten(1).gather(1, triangle)
        logits = top(torch.cat([z, pairs], 1))
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[index]).backward()
        update_tables()
        optimizer.step()
        optimizer.zero_grad()

    return step


def onednn() -> Any:
    """Stands in for NumPy, with the sgemm of the oneDNN that the trainer links."""
    sgemm = ctypes.CDLL(ctypes.util.find_library("dnnl")).dnnl_sgemm
    size, real, matrix = ctypes.c_int64, ctypes.c_float, (ctypes.c_void_p, ctypes.c_int64)
    sgemm.argtypes = [*[ctypes.c_char] * 2, *[size] * 3, real, *matrix, *matrix, real, *matrix]

    def matmul(a: Any, b: Any, out: Any) -> None:
        forms = [b"N" if m.flags.c_contiguous else b"T" for m in (a, b)]
        left, right, result = ((m.ctypes.data, m.shape[m.flags.c_contiguous]) for m in (a, b, out))
        if sgemm(*forms, *out.shape, len(b), 1, *left, *right, 0, *result) != 0:
            raise RuntimeError("dnnl_sgemm failed")

    return SimpleNamespace(asarray=np.asarray, matmul=matmul)


def products(case: Case, library: Any) -> Step:
    """The three matrix products of each dense layer and nothing else."""

    def matrix(shape: tuple[int, int]) -> Any:
        # PyTorch's allocator starts it on a cache line, and NumPy's does not.
        return library.asarray(torch.rand(shape).numpy())

    calls = []
    for index, (inputs, outputs) in enumerate(case.layers()):
        shapes = [(BATCH, inputs), (inputs, outputs), (BATCH, outputs)] * 2
        x, kernel, dy, dx, dk, y = map(matrix, shapes)
        calls += [(x, kernel, y), (x.T, dy, dk)] + [(dy, kernel.T, dx)] * (index > 0)

    def step(_: int) -> None:
        for a, b, result in calls:
            library.matmul(a, b, out=result)

    step(0)
    for a, b, result in calls:
        np.testing.assert_allclose(result[0], np.asarray(a[0]) @ np.asarray(b), rtol=1e-3)
    return step


def traffic(case: Case, rows: Sequence[int]) -> Step:
    """Streams as many bytes as the distinct rows of a batch need: a lookup, then an update."""
    distinct = sum(len(np.unique(ids)) for ids in draw_ids(case, rows)[0])
    memory = torch.ones(4, 1 + case.planes, distinct * case.width)

    def step(index: int) -> None:
        memory[index % 4, 0].sum()
        memory[index % 4, 1:].add_(1)

    return step


def main() -> None:
    peer, case, rows = sys.argv[1], CASES[sys.argv[2]], cardinalities(int(sys.argv[3]))
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    torch.set_flush_denormal(True)
    makers: dict[str, Callable[[], Step]] = {
        "pytorch-one-table": lambda: dlrm(case, one_table(case, rows), len(rows)),
        "pytorch-tables": lambda: dlrm(case, separate_tables(case, rows), len(rows)),
        "torchrec": lambda: dlrm(case, torchrec_tables(case, rows), len(rows)),
        "openblas": lambda: products(case, np),
        "mkl": lambda: products(case, torch),
        "onednn": lambda: products(case, onednn()),
        "traffic": lambda: traffic(case, rows),
    }
    step = makers[peer]()
    for index in count():
        start = time.perf_counter()
        step(index % BATCHES)
        print(f"step_time={(time.perf_counter() - start) * 1e3:.3f}", flush=True)


if __name__ == "__main__":
    main()
