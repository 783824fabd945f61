"""Trains with FSDP2 on CPUs, and resumes on another number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp2_resume.py FOLDER --epochs 1
torchrun --standalone --nproc-per-node 3 examples/fsdp2_resume.py FOLDER --epochs 2
"""

from pathlib import Path

import byte_model
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import roundel.torch  # noqa: F401  (registers the back end)


def save(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)


def load(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    """Each rank reads the parts that it now holds, whichever ranks wrote them."""
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def main() -> None:
    args = byte_model.parse_arguments()
    dist.init_process_group(args.backend)
    loader = byte_model.share_of(byte_model.read_windows(args.text))

    torch.manual_seed(0)
    model = byte_model.ByteModel()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), byte_model.LEARNING_RATE)

    # A checkpoint gets its metadata last, so one that was cut short is passed over.
    saved = args.checkpoints.glob("epoch-*/.metadata")
    done = max((int(each.parent.name.removeprefix("epoch-")) for each in saved), default=0)
    if done:
        load(model, optimizer, args.checkpoints / f"epoch-{done}")

    for epoch in range(done, args.epochs):
        loader.sampler.set_epoch(epoch)
        total = torch.zeros(())
        for batch in loader:
            optimizer.zero_grad()
            loss = model(batch)
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total)
        byte_model.report(epoch, total.item() / len(loader) / dist.get_world_size())
        save(model, optimizer, args.checkpoints / f"epoch-{epoch + 1}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
