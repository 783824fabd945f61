"""Trains a small convolutional network on MNIST or Fashion-MNIST, on any number of ranks.

roundel run -np 2 python examples/pytorch_mnist.py
"""

import argparse
import gzip
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

DEBIAN_DATASET = Path("/usr/share/datasets/fashion-mnist")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Train on MNIST or Fashion-MNIST.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--data-dir", type=Path, default=DEBIAN_DATASET, help="holds the four IDX files")
    add("--samples", type=positive, help="use only this many images of each split")
    add("--epochs", type=positive, default=3, help="passes over the training set")
    add("--batch-size", type=positive, default=64, help="on each rank")
    add("--test-batch-size", type=positive, default=1000, help="on each rank")
    add("--lr", type=float, default=0.02, help="the learning rate for one rank")
    add("--momentum", type=float, default=0.9, help="of SGD")
    add("--seed", type=int, default=42, help="for weights, dropout and shuffling")
    add("--log-interval", type=positive, default=100, help="batches between lines of progress")
    add("--fp16-allreduce", action="store_true", help="send gradients as float16")
    add("--use-adasum", action="store_true", help="merge the ranks' steps with Adasum")
    add("--gradient-predivide-factor", type=float, default=1.0, help="divides before the sum")
    add("--no-cuda", action="store_true", help="train on the CPU even if there is a GPU")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def read_idx(path: Path, header_bytes: int) -> torch.Tensor:
    compressed = path.with_suffix(".gz")
    if not path.is_file() and not compressed.is_file():
        raise SystemExit(
            f"neither {path} nor {compressed.name} exists; "
            "pass --data-dir, or run: apt-get install dataset-fashion-mnist"
        )
    content = path.read_bytes() if path.is_file() else gzip.decompress(compressed.read_bytes())
    return torch.tensor(np.frombuffer(content, np.uint8, offset=header_bytes))


def read_split(folder: Path, name: str, samples: int | None) -> TensorDataset:
    images = read_idx(folder / f"{name}-images-idx3-ubyte", 16).view(-1, 1, 28, 28)
    labels = read_idx(folder / f"{name}-labels-idx1-ubyte", 8)
    return TensorDataset(images[:samples] / 127.5 - 1, labels[:samples].long())


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(512, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def evaluate(model: nn.Module, share: DataLoader, device: torch.device) -> str:
    model.eval()
    loss = correct = images = 0.0
    with torch.no_grad():
        for inputs, labels in share:
            logits = model(inputs.to(device)).cpu()
            loss += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
            correct += (logits.argmax(1) == labels).sum().item()
            images += len(labels)
    # Totals are summed, since the ranks' shares may differ in size.
    loss, correct, images = hvd.allreduce(torch.tensor([loss, correct, images]), op=hvd.Sum)
    return f"loss {loss / images:.4f}, accuracy {correct / images:.4f} on {images:.0f} images"


def main() -> None:
    args = parse_arguments()
    hvd.init()
    torch.manual_seed(args.seed + hvd.rank())
    device = torch.device("cpu")
    if torch.cuda.is_available() and not args.no_cuda:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if hvd.rank() == 0:
        print(f"Training on {device}")

    train_set = read_split(args.data_dir, "train", args.samples)
    sampler = DistributedSampler(train_set, hvd.size(), hvd.rank(), seed=args.seed)
    train_share = DataLoader(train_set, args.batch_size, sampler=sampler)
    test_set = read_split(args.data_dir, "t10k", args.samples)
    own_tests = Subset(test_set, range(hvd.rank(), len(test_set), hvd.size()))
    test_share = DataLoader(own_tests, args.test_batch_size)

    model = build_model().to(device)
    # An average over more ranks bears a larger step. Adasum finds that scale by itself.
    learning_rate = args.lr * (1 if args.use_adasum else hvd.size())
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), learning_rate, args.momentum),
        named_parameters=model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
        op=hvd.Adasum if args.use_adasum else hvd.Average,
        gradient_predivide_factor=args.gradient_predivide_factor,
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)

    for epoch in range(1, args.epochs + 1):
        model.train()
        sampler.set_epoch(epoch)
        for number, (inputs, labels) in enumerate(train_share):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            if hvd.rank() == 0 and number % args.log_interval == 0:
                print(f"Epoch {epoch}, batch {number}/{len(train_share)}: loss {loss.item():.4f}")
        summary = evaluate(model, test_share, device)
        if hvd.rank() == 0:
            print(f"Epoch {epoch}, test set: {summary}")

    hvd.check_replicas(model)
    if hvd.rank() == 0:
        print(f"Replicas: all {hvd.size()} hold the same bits")


if __name__ == "__main__":
    main()
