"""Runs `roundel dlrm` and `dcnv2` with no flags on user/item tables, beside logistic regression."""

import argparse
import json
import resource
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

LAUNCHER = Path(__file__).resolve().parents[2] / "python/roundel/bin/roundel"
TRAIN_ROWS = 100_000
TEST_ROWS = 50_000


@dataclass
class Shape:
    users: int
    items: int
    alpha: float = 0
    rank: int = 0
    side_columns: bool = False


SHAPES = {
    "1,000 users, 500 items": Shape(1000, 500),
    "5,000 users, 2,000 items": Shape(5000, 2000),
    "20,000 users, 5,000 items": Shape(20000, 5000),
    "The same, from a power law": Shape(20000, 5000, alpha=1),
    "The same, with side columns": Shape(20000, 5000, alpha=1, side_columns=True),
    "1,000 users, 500 items, interactions of rank 4": Shape(1000, 500, rank=4),
}


def draw(shape: Shape) -> pd.DataFrame:
    """Each user and item adds a standard normal effect to the logit."""
    random = np.random.default_rng(11)
    rows = TRAIN_ROWS + TEST_ROWS
    table = pd.DataFrame()
    logits = np.full(rows, -0.5)
    products = np.ones((rows, shape.rank))
    for name, count in {"user_id": shape.users, "item_id": shape.items}.items():
        weights = np.arange(1.0, count + 1) ** -shape.alpha
        table[name] = ids = random.choice(count, rows, p=weights / weights.sum())
        logits += random.normal(size=count)[ids]
        products *= random.normal(size=(count, shape.rank))[ids]
    logits += products.sum(1) / 2
    if shape.side_columns:
        table["price"] = prices = random.normal(size=rows).round(3)
        table["device_id"] = devices = random.integers(0, 5, rows)
        logits += prices / 2 + devices / 5
    table["clicked"] = (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(int)
    return table


def regression_auc(train: pd.DataFrame, test: pd.DataFrame) -> float:
    ids = [name for name in train.columns if name.endswith("_id")]
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ids), ("drop", "clicked"), remainder="passthrough"
    )
    model = make_pipeline(encoder, LogisticRegression(solver="liblinear"))
    scores = model.fit(train, train["clicked"]).decision_function(test)
    return float(roc_auc_score(test["clicked"], scores))


def roundel(folder: Path, *arguments: str) -> float:
    """Returns the CPU seconds that it took."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([LAUNCHER, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(folder: Path, seeds: int) -> str:
    """The cells of a table's row, for the data that is prepared in `folder`."""
    cells, seconds = [], []
    for network in ("dlrm", "dcnv2"):
        scores = []
        for seed in range(seeds):
            flags = ["--cpu", "--dataset_path=data", f"--seed={seed}", "--intra_op_parallelism=1"]
            seconds.append(roundel(folder, network, *flags))
            record = (folder / "dlrm_tf_log.json").read_text().splitlines()[-1]
            scores.append(json.loads(record.removeprefix("DLLL "))["data"]["auc"])
        cells.append(f"{min(scores):.4f} to {max(scores):.4f}")
    return f"{' | '.join(cells)} | {max(seconds):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="runs of each network (default: 3)")
    parser.add_argument("--adult", type=Path, help="a folder with adult.data and adult.test")
    arguments = parser.parse_args()
    print("| Data | Logistic regression | dlrm | dcnv2 | CPU seconds, at most |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        prepare = ["data", "csv", "--output=data"]
        if adult := arguments.adult and arguments.adult.resolve():
            files = [f"--train={adult}/adult.data", f"--test={adult}/adult.test"]
            roundel(folder, *prepare, *files, "--label=14")
            print(f"| UCI Adult | | {measure(folder, arguments.seeds)} |", flush=True)
        for name, shape in SHAPES.items():
            table = draw(shape)
            train, test = table[:TRAIN_ROWS], table[TRAIN_ROWS:]
            train.to_csv(folder / "train.csv", index=False)
            test.to_csv(folder / "test.csv", index=False)
            roundel(folder, *prepare, "--train=train.csv", "--test=test.csv", "--label=clicked")
            cells = f"{regression_auc(train, test):.4f} | {measure(folder, arguments.seeds)}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
