"""Measures training throughput on random images.

roundel run -np 2 python examples/pytorch_synthetic_benchmark.py
"""

import argparse
import importlib
import statistics
import time

import horovod.torch as hvd
import torch
from torch import nn

CLASSES = 1000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measure training throughput on random images.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="resnet50", help="any other name is looked up in torchvision")
    add("--batch-size", type=positive, default=32, help="on each rank")
    add("--image-size", type=positive, default=224, help="the height and width")
    add("--num-warmup-batches", type=int, default=10, help="batches before the clock starts")
    add("--num-batches-per-iter", type=positive, default=10, help="batches in one measurement")
    add("--num-iters", type=positive, default=10, help="measurements")
    add("--fp16-allreduce", action="store_true", help="send gradients as float16")
    add("--use-adasum", action="store_true", help="merge the ranks' steps with Adasum")
    add("--no-cuda", action="store_true", help="train on the CPU even if there is a GPU")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Bottleneck(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        keeps_shape = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else convolution(inputs, 4 * width, 1, stride)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return (self.branch(images) + self.shortcut(images)).relu_()


def resnet50() -> nn.Module:
    layers = [convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, stride if block == 0 else 1))
            channels = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)
    return nn.Sequential(*layers, *head)


def build_model(name: str) -> nn.Module:
    if name == "resnet50":
        return resnet50()
    try:
        return importlib.import_module("torchvision.models").get_model(name)
    except ModuleNotFoundError:
        raise SystemExit(f"--model {name} needs torchvision: pip install torchvision") from None


def main() -> None:
    args = parse_arguments()
    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available() and not args.no_cuda:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())

    model = build_model(args.model).to(device)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0.01 * (1 if args.use_adasum else hvd.size())),
        named_parameters=model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
        op=hvd.Adasum if args.use_adasum else hvd.Average,
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    images = torch.randn(args.batch_size, 3, args.image_size, args.image_size, device=device)
    labels = torch.randint(CLASSES, (args.batch_size,), device=device)

    def images_per_second(batches: int) -> float:
        start = time.perf_counter()
        for _ in range(batches):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return batches * len(images) / (time.perf_counter() - start)

    def report(line: str) -> None:
        if hvd.rank() == 0:
            print(line, flush=True)

    unit = "GPU" if device.type == "cuda" else "CPU"
    report(f"Model: {args.model}, {sum(each.numel() for each in model.parameters())} parameters")
    report(f"Batch size: {args.batch_size}")
    report(f"Number of {unit}s: {hvd.size()}")
    images_per_second(args.num_warmup_batches)
    rates = []
    for number in range(args.num_iters):
        rates.append(images_per_second(args.num_batches_per_iter))
        report(f"Iter #{number}: {rates[-1]:.1f} img/sec per {unit}")

    mean, spread = statistics.mean(rates), 1.96 * statistics.pstdev(rates)
    ranks = hvd.size()
    report(f"Img/sec per {unit}: {mean:.1f} +-{spread:.1f}")
    report(f"Total img/sec on {ranks} {unit}(s): {ranks * mean:.1f} +-{ranks * spread:.1f}")


if __name__ == "__main__":
    main()
