"""The settings of a training run."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from roundel.errors import UsageError
from roundel.recipes import framework
from roundel.recipes.files import make_writable_folder
from roundel.recipes.training.schedule import Scaling, Schedule, scale

_LONGEST_WARMUP_EPOCHS = 3


@dataclass(frozen=True)
class TrainOptions:
    output_dir: Path
    framework: str = "tensorflow"
    use_case: str | None = None
    epochs: int = 1
    batch_size: int = 32
    #: None stands for the batch size, with which weak scaling leaves the rate as it is.
    batch_denom: int | None = None
    scaling: str = "weak"
    learning_rate: float | None = None
    warmup_epochs: float | None = None
    #: None trains all layers of a text model, and only the last of an image model.
    fine_tune: bool | None = None
    add_aug: list[str] = field(default_factory=list)
    early_stopping: bool = False
    lr_decay: bool = False
    init_checkpoints: Path | None = None
    checkpoint_minutes: float = 10
    seed: int = 0
    #: Whether the model of the epoch with the best validation accuracy is saved, or the last.
    keeps_best: bool = False
    #: Horovod's warm-up, and a constant rate after it, even when all layers are trained.
    has_horovod_schedule: bool = False

    def scaled(self, default_rate: float, ranks: int) -> Scaling:
        denominator = self.batch_denom or self.batch_size
        rate = self.learning_rate or default_rate
        return scale(self.scaling, self.batch_size, denominator, rate, ranks)

    def schedule(self, peak: float, ranks: int, is_fine_tuning: bool) -> Schedule:
        warmup = self.warmup_epochs
        if warmup is None:
            usual = math.inf if self.has_horovod_schedule else self.epochs / 10
            warmup = min(usual, _LONGEST_WARMUP_EPOCHS)
        falls = is_fine_tuning and not self.has_horovod_schedule
        start = 0.0 if falls else 1 / ranks
        return Schedule(peak, self.epochs, warmup, start, falls, self.lr_decay)

    def identity(self) -> list[object]:
        """What must be the same for a run to go on from another's checkpoint."""
        return [
            *(self.framework, self.batch_size, self.batch_denom, self.scaling, self.learning_rate),
            *(self.warmup_epochs, sorted(self.add_aug), self.lr_decay, self.init_checkpoints),
            *(self.seed, self.keeps_best, self.has_horovod_schedule),
        ]

    def check(self) -> None:
        """Finds what would otherwise fail late."""
        framework.require("matplotlib", "tensorboard")
        if self.init_checkpoints and not self.init_checkpoints.exists():
            raise UsageError(f"--init-checkpoints {self.init_checkpoints} does not exist")
        make_writable_folder(self.output_dir)
