"""Runs `roundel data`, and reads what it wrote with PyYAML and NumPy alone."""

import subprocess
from dataclasses import dataclass

import numpy as np
import yaml

from harness import LAUNCHER


def command(*arguments):
    return [LAUNCHER, "data", *map(str, arguments)]


def run(*arguments, status=0, **options):
    """Returns the standard output, or after a failure the standard error."""
    result = subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def refusal(*arguments):
    return run(*arguments, status=2)


def tree(root, pattern="*"):
    files = (file for file in root.rglob(pattern) if file.is_file())
    return {str(file.relative_to(root)): file.read_bytes() for file in files}


def read_yaml(path):
    return yaml.safe_load(path.read_text())


@dataclass
class Arrays:
    labels: np.ndarray
    numerical: np.ndarray
    ids: np.ndarray

    def rows(self):
        """Exactly, since a double holds every id and half."""
        return np.column_stack([self.labels, self.numerical, self.ids]).astype(np.float64)


def load(root, split):
    spec = read_yaml(root / "feature_spec.yaml")
    columns = {}
    for chunk in spec["source_spec"]["test" if split == "validation" else split]:
        names = chunk["features"]
        file = root / split / chunk["files"][0].split("/")[1]
        values = np.fromfile(file, spec["feature_spec"][names[0]]["dtype"])
        columns.update(zip(names, values.reshape(-1, len(names)).T, strict=True))
    labels = columns[spec["channel_spec"]["label"][0]]

    def stack(channel):
        names = spec["channel_spec"][channel]
        return np.array([columns[name] for name in names]).reshape(len(names), len(labels)).T

    return Arrays(labels, stack("numerical"), stack("categorical"))


def cardinalities(root):
    spec = read_yaml(root / "feature_spec.yaml")
    return [spec["feature_spec"][n]["cardinality"] for n in spec["channel_spec"]["categorical"]]


def criteo_lines(rows, seed):
    """Power-law values, with some missing, negative, huge, or not of eight hexadecimal digits."""
    random = np.random.default_rng(seed)
    numbers = np.array(["", "-1", "-2", "-3", "23159456", *map(str, range(0, 9000, 7))])
    hashes = [f"{i * 0x9E3779B1 % 2**32:08x}" for i in range(3000)]
    values = np.array([hashes[1], "", hashes[0], "A1", "0000000g", "a longer value", *hashes[2:]])
    table = np.column_stack(
        [
            random.integers(0, 2, rows).astype(str),
            numbers[random.zipf(1.2, (rows, 13)) % len(numbers)],
            values[(random.zipf(1.3, (rows, 26)) - 1) % np.geomspace(3, 3000, 26).astype(int)],
        ]
    )
    return ["\t".join(row) + "\n" for row in table.tolist()]


def write_table(path, columns):
    """From a mapping of names to values, none of which needs quotes."""
    rows = zip(*columns.values(), strict=True)
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [columns, *rows]))
    return path


def kinds(root):
    return {c["name"]: c["kind"] for c in read_yaml(root / "preparation.yaml")["columns"]}


def vocabulary(root, feature=0):
    return (root / f"vocabularies/cat_{feature}.txt").read_text().splitlines()


def decoded(root, split, feature=0):
    """A categorical feature's values, with None for id 0."""
    values = [None, *vocabulary(root, feature)]
    return [values[i] for i in load(root, split).ids[:, feature]]
