"""Times allreduce and ResNet-50's step, in turn with PyTorch's own NCCL and Gloo back ends.

roundel run -np 2 python benchmarks/gpu.py
"""

import argparse
import copy
import inspect
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import roundel.torch as hvd

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from pytorch_synthetic_benchmark import CLASSES, resnet50

Contenders = dict[str, Callable[[], object]]

SIZES = {
    "4 B": 4,
    "4 KiB": 4 << 10,
    "256 KiB": 256 << 10,
    "4 MiB": 4 << 20,
    "100 MiB": 100 << 20,
    "256 MiB": 256 << 20,
}
ROUNDS = 5
SHORTEST_TURN = 0.02
#: Long enough for the host to get ahead of the GPU, as it is in training.
TRAINING_TURN = 0.4
WARM_UP_STEPS = 6
#: DistributedOptimizer sends no batch statistics, so DDP must not. Its switch has had two names.
BUFFER_SWITCH = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")
    if name in inspect.signature(DistributedDataParallel).parameters
)
#: Contenders that are slow get fewer rounds, so that one comparison takes about this many seconds.
LONGEST_COMPARISON = 8.0


def report(line: str = "") -> None:
    if hvd.rank() == 0:
        print(line, flush=True)


def seconds_for(call: Callable[[], object], repeats: int, device: torch.device) -> float:
    """For one call, on the slowest rank, from an idle device to an idle device."""
    drain = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    drain()
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    drain()
    own = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    return float(hvd.allreduce(own, op=hvd.Max))


def compare(
    contenders: Contenders, device: torch.device, turn: float = SHORTEST_TURN
) -> dict[str, float]:
    """Medians over interleaved rounds. The contenders must have been called once already."""
    first = {name: seconds_for(call, 1, device) for name, call in contenders.items()}
    repeats = {name: min(int(turn / each) + 1, 200) for name, each in first.items()}
    one_round = sum(first[name] * repeats[name] for name in contenders)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(min(max(int(LONGEST_COMPARISON / one_round), 1), ROUNDS)):
        for name, call in contenders.items():
            times[name].append(seconds_for(call, repeats[name], device))
    return {name: statistics.median(each) for name, each in times.items()}


def bytes_copied_to_host(call: Callable[[], object], device: torch.device) -> int | None:
    """By the profiler, in one call. None if it cannot see the device."""
    if device.type != "cuda":
        return None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    if not any(each.get("cat") == "kernel" for each in events):
        return None
    return sum(each["args"]["bytes"] for each in events if "Memcpy DtoH" in each.get("name", ""))


def open_nccl(device: torch.device) -> Any:
    """PyTorch's own group, or None after saying why not."""
    shares_gpus = hvd.local_size() > torch.cuda.device_count()
    if device.type != "cuda" or not dist.is_nccl_available():
        report("PyTorch's NCCL is left out: it needs a GPU.")
    elif shares_gpus and os.environ.get("ROUNDEL_NCCL_SHARE_GPU") != "1":
        report(
            "PyTorch's NCCL is left out: ranks share a GPU, and ROUNDEL_NCCL_SHARE_GPU is not 1."
        )
    else:
        return dist.new_group(backend="nccl")
    return None


def time_allreduce(peers: dict[str, Any], device: torch.device) -> None:
    report("\nAllreduce of float32: µs, and a peer's time over Roundel's\n")
    report(f"| Size | Roundel | {' | '.join(peers)} |\n|---|---|{'---|' * len(peers)}")
    for label, size in SIZES.items():
        tensor = torch.empty(size // 4, device=device)
        contenders: Contenders = {"Roundel": partial(hvd.allreduce_, tensor, op=hvd.Sum)}
        for name, group in peers.items():
            contenders[name] = partial(dist.all_reduce, tensor, group=group)
        for name, call in contenders.items():
            tensor.fill_(hvd.rank() + 1)
            call()
            if not bool((tensor == sum(range(hvd.size() + 1))).all()):
                raise SystemExit(f"{name} got the sum of {label} wrong")
        tensor.zero_()  # So that repeated sums do not overflow.
        times = compare(contenders, device)
        ours = times["Roundel"]
        cells = [f"{times[name] * 1e6:,.0f} ({times[name] / ours:.2f})" for name in peers]
        report(f"| {label} | {ours * 1e6:,.0f} | {' | '.join(cells)} |")


def time_resnet(peers: dict[str, Any], device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    batch, side = (128, 224) if on_gpu else (2, 32)
    layout = torch.channels_last
    images = torch.randn(batch, 3, side, side, device=device).to(memory_format=layout)
    labels = torch.randint(CLASSES, (batch,), device=device)
    original = resnet50().to(device, memory_format=layout)
    hvd.broadcast_parameters(original.state_dict(), root_rank=0)

    def step(model: Any, optimizer: Any) -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()

    def trainer(group: Any = None, wrap: Callable[[Any], Any] = lambda each: each) -> Any:
        model = copy.deepcopy(original)
        if group is not None:
            model = DistributedDataParallel(
                model, process_group=group, gradient_as_bucket_view=True, **{BUFFER_SWITCH: False}
            )
        return partial(step, model, wrap(torch.optim.SGD(model.parameters(), 1e-4)))

    contenders = {
        "No communication": trainer(),
        "DistributedOptimizer": trainer(wrap=hvd.DistributedOptimizer),
    }
    for name, group in {"Roundel": dist.new_group(backend="roundel"), **peers}.items():
        contenders[f"DistributedDataParallel on {name}"] = trainer(group)
    copied = {}
    for name, call in contenders.items():
        # Buckets are settled by then, and the next step is not one whose replicas are compared.
        seconds_for(call, WARM_UP_STEPS if on_gpu else 1, device)
        copied[name] = bytes_copied_to_host(call, device)
    times = compare(contenders, device, TRAINING_TURN if on_gpu else SHORTEST_TURN)
    numbers = "bf16" if on_gpu else "float32"
    report(f"\nA step of ResNet-50 in {numbers}, with {batch} images of {side} pixels a rank\n")
    report("| Trainer | ms | Share of the speed with no communication | Bytes copied to the host |")
    report("|---|---|---|---|")
    for name, each in times.items():
        share = times["No communication"] / each
        count = "not seen" if copied[name] is None else f"{copied[name]:,}"
        report(f"| {name} | {each * 1e3:,.1f} | {share:.3f} | {count} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time Roundel on the GPUs of one host.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = torch.device(parser.parse_args().device)
    hvd.init()
    if hvd.local_size() < hvd.size():
        parser.error("all ranks must be on one host")
    if device.type == "cuda":
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"file://{hvd.broadcast_object(folder)}/store"
        dist.init_process_group("gloo", meeting, rank=hvd.rank(), world_size=hvd.size())
        groups = {"NCCL": open_nccl(device), "Gloo": dist.group.WORLD}
        peers = {name: group for name, group in groups.items() if group is not None}
        time_allreduce(peers, device)
        time_resnet(peers, device)
        dist.destroy_process_group()
        hvd.barrier()


if __name__ == "__main__":
    main()
