"""A step of Hugging Face's Trainer, with its default settings, on a BERT of MiniLM-L6's size."""

from __future__ import annotations

import gc
import tempfile
from time import perf_counter
from typing import Any

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from workloads import training
from workloads.libraries import Library
from workloads.workload import Call, Workload

SHAPE = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536, "num_labels": 77}
TOKENS, ROWS = 32, 4096

gc.freeze()  # As the worker does for the modules that it imports itself.


class _LoneTrainer(Trainer):  # type: ignore[misc]
    """Accelerate has one state for a process, so this one is in the job too, but keeps silent."""

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator.no_sync(model):
            return super().training_step(model, *args, **kwargs)


class _Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, barrier: Call) -> None:
        self._barrier = barrier
        self._start = self.seconds = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._barrier()
        self._start = perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = perf_counter() - self._start


class _Steps(Workload):
    """The Trainer owns its loop, so a block is one `train()`, timed from within."""

    def __init__(self, trainer: Trainer) -> None:
        parameters = list(trainer.model.parameters())
        super().__init__(
            trainer.train,
            payload_bytes=sum(each.nbytes for each in parameters),
            fingerprint=lambda: training.fingerprint(each.detach().numpy() for each in parameters),
        )
        self._trainer = trainer

    def seconds(self, calls: int, barrier: Call) -> float:
        if not calls:
            return 0.0
        self._trainer.args.max_steps = calls
        self._trainer.add_callback(stopwatch := _Stopwatch(barrier))
        self._trainer.train()
        self._trainer.remove_callback(stopwatch)
        return stopwatch.seconds


def step(library: Library, together: bool) -> Workload:
    torch.manual_seed(0)
    config = BertConfig(**SHAPE)
    texts = torch.randint(config.vocab_size, (ROWS, TOKENS))
    labels = torch.randint(config.num_labels, (ROWS,))
    rows = [{"input_ids": text, "labels": label} for text, label in zip(texts, labels, strict=True)]
    arguments = TrainingArguments(
        tempfile.gettempdir(),  # Nothing is written there.
        use_cpu=True,
        learning_rate=training.ADAMW_RATE,
        average_tokens_across_devices=together,
        save_strategy="no",
        disable_tqdm=True,
    )
    kind = Trainer if together else _LoneTrainer
    workload = _Steps(kind(BertForSequenceClassification(config), arguments, train_dataset=rows))
    workload.seconds(1, library.barrier)
    return workload
