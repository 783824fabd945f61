"""Fine-tunes a pretrained transformer on BANKING77 with Hugging Face's Trainer, on CPUs.

torchrun --standalone --nproc-per-node 2 examples/huggingface_trainer.py FOLDER

The folder holds train.csv and test.csv, with the columns `text` and `category`. BANKING77 is by
Casanueva, Temčinas, Gerz, Henderson and Vulić (PolyAI, 2020), under CC BY 4.0.
"""

import argparse
import csv
import random
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

import roundel.torch  # noqa: F401  (registers the back end)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Fine-tune a text classifier with Hugging Face's Trainer.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("data", type=Path, help="holds train.csv and test.csv")
    add("--backend", default="roundel", help="of torch.distributed, such as gloo")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    add("--output", default="banking77-model", help="the folder for the trained model")
    add("--samples", type=int, help="use only this many rows of each file")
    add("--epochs", type=int, default=1, help="passes over the training set")
    add("--batch-size", type=int, default=32, help="on each rank")
    add("--lr", type=float, default=5e-4, help="the highest learning rate")
    return parser.parse_args()


def read_rows(path: Path) -> list[dict[str, str]]:
    """Shuffled alike on every rank, since the files are sorted by category."""
    with path.open(newline="", encoding="utf-8-sig") as stream:
        reader = csv.reader(stream, skipinitialspace=True)
        names = [name.strip().lower() for name in next(reader, [])]
        if not {"text", "category"} <= set(names):
            sys.exit(f"{path}: the first line must be `text,category`, with a comma, not {names}")
        rows = []
        for cells in reader:
            row = dict(zip(names, map(str.strip, cells), strict=False))
            if len(cells) == len(names) and row["text"] and row["category"]:
                rows.append(row)
            elif "".join(cells).strip():
                sys.exit(f"{path}, line {reader.line_num}: {cells} is not a text and a category")
    random.Random(0).shuffle(rows)
    return rows


def accuracy(outcome: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (outcome.predictions.argmax(-1) == outcome.label_ids).mean()}


def main() -> None:
    args = parse_arguments()
    # On CPUs, the Trainer's `ddp_backend` takes only Gloo and MPI. But it uses a group that exists.
    dist.init_process_group(args.backend)

    train, test = read_rows(args.data / "train.csv"), read_rows(args.data / "test.csv")
    categories = sorted({row["category"] for row in train})
    labels = {category: label for label, category in enumerate(categories)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

    def encode(rows: list[dict[str, str]]) -> list[dict[str, Any]]:
        return [
            {**tokenizer(row["text"], truncation=True), "label": labels[row["category"]]}
            for row in rows[: args.samples]
        ]

    transformers.set_seed(0)
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(
            args.model, id2label=dict(enumerate(categories)), label2id=labels
        ),
        transformers.TrainingArguments(
            args.output,
            use_cpu=True,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=args.batch_size,
            train_sampling_strategy="group_by_length",
            learning_rate=args.lr,
            warmup_steps=0.1,
            average_tokens_across_devices=False,  # A classifier's loss is already a mean.
            ddp_find_unused_parameters=False,
            save_strategy="no",
        ),
        train_dataset=encode(train),
        eval_dataset=encode(test),
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    trainer.save_model()
    scores = trainer.evaluate()
    if dist.get_rank() == 0:
        print(
            f"On {dist.get_world_size()} ranks of {dist.get_backend()}: "
            f"test loss {scores['eval_loss']:.4f}, accuracy {scores['eval_accuracy']:.4f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
