"""Trains with Lightning on CPUs, and resumes on another number of ranks.

torchrun --standalone --nproc-per-node 2 examples/lightning_resume.py FOLDER --epochs 1
torchrun --standalone --nproc-per-node 3 examples/lightning_resume.py FOLDER --epochs 2
"""

import os

import byte_model
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import roundel.torch  # noqa: F401  (registers the back end)


class LanguageModel(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, windows: torch.Tensor) -> None:
        super().__init__()
        self.model = byte_model.ByteModel()
        self.windows = windows

    def train_dataloader(self) -> DataLoader:
        return byte_model.share_of(self.windows)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), byte_model.LEARNING_RATE)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.model(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def on_train_epoch_end(self) -> None:
        byte_model.report(self.current_epoch, self.trainer.callback_metrics["loss"].item())


def main() -> None:
    args = byte_model.parse_arguments()
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    trainer = lightning.Trainer(
        strategy=DDPStrategy(process_group_backend=args.backend),
        accelerator="cpu",
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", "1")) // devices,
        max_epochs=args.epochs,
        callbacks=ModelCheckpoint(args.checkpoints, "latest", enable_version_counter=False),
        logger=False,
        enable_progress_bar=False,
    )
    torch.manual_seed(0)
    module = LanguageModel(byte_model.read_windows(args.text))
    latest = args.checkpoints / "latest.ckpt"
    trainer.fit(module, ckpt_path=latest if latest.exists() else None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
