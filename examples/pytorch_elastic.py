"""Trains on Fashion-MNIST, and goes on when ranks are lost or the hosts change.

roundel run -np 2 --min-np 1 python examples/pytorch_elastic.py
"""

import argparse
from pathlib import Path

import horovod.torch as hvd
import torch
from pytorch_mnist import DEBIAN_DATASET, build_model, positive, read_split
from torch.utils.data import DataLoader

BATCH_SIZE = 32  # On each rank.
LEARNING_RATE = 0.01  # For one rank.


def train(state: hvd.elastic.TorchState, args: argparse.Namespace) -> None:
    loader = DataLoader(state.sampler.dataset, BATCH_SIZE, sampler=state.sampler)
    images, labels = read_split(args.data_dir, "t10k", args.samples).tensors
    while state.epoch < args.epochs:
        state.model.train()
        for number, (inputs, targets) in enumerate(loader):
            state.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(state.model(inputs), targets).backward()
            state.optimizer.step()
            state.sampler.record_batch(number, BATCH_SIZE)
            state.commit()

        state.epoch += 1
        state.sampler.set_epoch(state.epoch)
        state.commit()

        state.model.eval()
        share = slice(hvd.rank(), None, hvd.size())
        with torch.no_grad():
            hits = (state.model(images[share]).argmax(1) == labels[share]).sum()
        accuracy = hvd.allreduce(hits, op=hvd.Sum) / len(labels)
        if hvd.rank() == 0:
            print(f"Epoch {state.epoch} on {hvd.size()} ranks: accuracy {accuracy:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train elastically on Fashion-MNIST.")
    parser.add_argument("--data-dir", type=Path, default=DEBIAN_DATASET, help="the IDX files")
    parser.add_argument("--epochs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument("--samples", type=positive, help="use only so many images of each split")
    args = parser.parse_args()

    # All of this runs again after a restart, before the last commit is restored.
    hvd.init()
    torch.manual_seed(hvd.rank())
    model = build_model()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), LEARNING_RATE * hvd.size(), momentum=0.9),
        named_parameters=model.named_parameters(),
    )
    sampler = hvd.elastic.ElasticSampler(read_split(args.data_dir, "train", args.samples))
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0)

    def scale_learning_rate() -> None:
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * hvd.size()

    state.register_reset_callbacks([scale_learning_rate])
    hvd.elastic.run(train)(state, args)


if __name__ == "__main__":
    main()
