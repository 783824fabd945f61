"""What lightning_resume.py and fsdp2_resume.py share: a transformer that predicts the next byte."""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

CONTEXT, WIDTH, HEADS, LAYERS = 64, 64, 4, 2
# Of all ranks together, so that a run takes the same steps on any number of them.
BATCH_SIZE = 48
LEARNING_RATE = 3e-3
PYTHONS_HELP = Path(pydoc_data.topics.__file__)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train a language model, from its checkpoint if there is one.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("checkpoints", type=Path, help="a folder that every rank can reach")
    add("--backend", default="roundel", help="of torch.distributed, such as gloo")
    add("--text", type=Path, default=PYTHONS_HELP, help="the file to learn from")
    add("--epochs", type=int, default=1, help="in all, with those of earlier runs")
    return parser.parse_args()


class ByteModel(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True, bias=False
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, windows.device)
        hidden = self.embedding(windows[:, :-1]) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), windows[:, 1:])


def read_windows(text: Path) -> torch.Tensor:
    """Rows of CONTEXT + 1 bytes, in whole batches."""
    content, batch_bytes = text.read_bytes(), BATCH_SIZE * (CONTEXT + 1)
    if len(content) < batch_bytes:
        raise SystemExit(f"{text} has {len(content)} bytes, but one batch takes {batch_bytes}")
    whole = content[: len(content) - len(content) % batch_bytes]
    return torch.tensor(list(whole)).view(-1, CONTEXT + 1)


def share_of(windows: torch.Tensor) -> DataLoader:
    """This rank's part of each batch."""
    ranks = dist.get_world_size()
    if BATCH_SIZE % ranks:
        raise SystemExit(f"a batch of {BATCH_SIZE} does not divide among {ranks} ranks")
    return DataLoader(windows, BATCH_SIZE // ranks, sampler=DistributedSampler(windows))


def report(epoch: int, loss: float) -> None:
    if dist.get_rank() == 0:
        ranks = f"{dist.get_world_size()} ranks of {dist.get_backend()}"
        print(f"Epoch {epoch + 1} on {ranks}: loss {loss:.4f}")
