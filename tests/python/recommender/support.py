"""Runs the trainer, and writes its inputs and reads its outputs without any of its code."""

import json
import re
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import LAUNCHER, environment

CARDINALITIES = (200, 3, 40, 1, 17)
# No width is a multiple of a vector, and no batch divides among 2 or 3 ranks.
COMMON = {"batch_size": 37, "valid_batch_size": 25, "seed": 7, "warmup_steps": 0, "print_freq": 1}
# With this the flags leave nothing to be chosen from the data.
COMMON |= {"epochs": 1}
NETWORKS = {
    "dlrm": {
        "bottom_mlp_dims": "21,10",
        "top_mlp_dims": "19,7,1",
        "embedding_dim": 10,
        "learning_rate": 0.5,
    },
    "dcnv2": {
        "bottom_mlp_dims": "21,6",
        "top_mlp_dims": "19,1",
        "embedding_dim": "9,4,18,1,5",
        "num_cross_layers": 2,
        "cross_layer_projection_dim": 11,
        "learning_rate": 0.01,
    },
}
LEFT_ALONE = dict.fromkeys(COMMON | NETWORKS["dlrm"] | NETWORKS["dcnv2"])


@dataclass
class Split:
    numerical: np.ndarray
    bags: list  # By table, then by sample: an array of ids.
    labels: np.ndarray

    def __getitem__(self, rows):
        return Split(self.numerical[rows], [bags[rows] for bags in self.bags], self.labels[rows])


@dataclass
class Data:
    path: Path
    format: str
    train: Split
    test: Split


def make_data(path, cardinalities=CARDINALITIES, numerical=3, sizes=(120, 52), longest=None):
    """Split binary files; or TFRecords with bags of 0 to `longest` ids."""
    random = np.random.default_rng(1)

    def draw(size):
        def bags(rows):
            lengths = random.integers(0, longest + 1, size) if longest else [1] * size
            return [random.integers(0, rows, length) for length in lengths]

        values = random.normal(size=(size, numerical)).astype(np.float16)
        return Split(values, [bags(rows) for rows in cardinalities], random.random(size) < 0.4)

    return write_data(path, cardinalities, *map(draw, sizes), longest)


def write_data(path, cardinalities, train, test, longest=None):
    data = Data(path, "split_tfrecords" if longest else "tf_raw", train, test)
    tables = [f"c{i}" for i in range(len(cardinalities))]
    columns = [f"n{i}" for i in range(train.numerical.shape[1])]
    features = {name: {"dtype": "float16"} for name in columns} | {"y": {"dtype": "bool"}}
    for name, rows in zip(tables, cardinalities, strict=True):
        features[name] = {"dtype": "int32", "cardinality": rows, "hotness": longest or 1}
    sources = {}
    for name, split in {"train": data.train, "test": data.test}.items():
        (path / name).mkdir(parents=True)
        if longest:
            write_tfrecords(path / name, split)
        else:
            sources[name] = write_binary(path, name, split, tables, columns)
    channels = {"categorical": tables, "numerical": columns, "label": ["y"]}
    spec = {"feature_spec": features, "channel_spec": channels, "source_spec": sources or None}
    (path / "feature_spec.yaml").write_text(json.dumps(spec, indent=1))
    return data


def write_binary(path, name, split, tables, columns):
    chunks = [(["y"], split.labels)] + [(columns, split.numerical)] * bool(columns)
    chunks += [([t], np.array(b, np.int32)) for t, b in zip(tables, split.bags, strict=True)]
    for features, values in chunks:
        values.tofile(path / name / f"{features[0]}.bin")
    return [
        {"type": "split_binary", "features": features, "files": [f"{name}/{features[0]}.bin"]}
        for features, _ in chunks
    ]


def write_tfrecords(path, split):
    """The whole split is one record of each feature."""

    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    def field(number, payload):
        return varint(number << 3 | 2) + varint(len(payload)) + payload

    def tensor(code, size, content):
        return b"\x08" + varint(code) + field(2, field(2, b"\x08" + varint(size))) + content

    def numbers(values):
        code = {"int32": 3, "int8": 6, "float16": 19}[values.dtype.name]
        return tensor(code, values.size, field(4, values.tobytes()))

    def checked(payload):
        crc = 0xFFFFFFFF
        for byte in payload:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
        crc ^= 0xFFFFFFFF
        return payload + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def write(name, dtype, proto, width=1):
        example = field(1, field(1, field(1, b"data") + field(2, field(1, field(1, proto)))))
        (path / name).mkdir()
        record = checked(struct.pack("<Q", len(example))) + checked(example)
        (path / name / "data_0.tfrecords").write_bytes(record)
        layout = {"format": "tfrecords", "dtype": dtype, "multihot": dtype == "int32"}
        layout |= {"feature_name": "data", "num_features": width}
        (path / name / "format.json").write_text(json.dumps(layout))

    (path / "length.json").write_text("1")
    write("label", "int8", numbers(split.labels.astype(np.int8)))
    write("numerical", "float16", numbers(split.numerical), split.numerical.shape[1])
    for index, bags in enumerate(split.bags):
        parts = np.concatenate(bags), np.cumsum([0, *map(len, bags)])
        content = b"".join(field(8, numbers(part.astype(np.int32))) for part in parts)
        write(f"categorical_{index}", "int32", tensor(7, 2, content))


def command(data, network="dlrm", **flags):
    """A flag that is None is left out. No `data` means synthetic data."""
    source = {"dataset_type": data.format if data else "synthetic"}
    flags = COMMON | NETWORKS[network] | source | {"dataset_path": data and data.path} | flags
    given = {name: value for name, value in flags.items() if value is not None}
    return [str(LAUNCHER), network, *(f"--{name}={value}" for name, value in given.items())]


def run(data, network="dlrm", *, status=0, env=None, before=(), **flags):
    """Runs in the current directory, which the tests make a temporary one."""
    result = subprocess.run(
        [*before, *command(data, network, **flags)],
        env=environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert result.returncode == status, result.stderr
    return result


def trained(data, network="dlrm", **flags):
    """The arrays of the checkpoint that a run leaves in ./out."""
    run(data, network, save_checkpoint_path="out", **flags)
    return arrays("out")


def arrays(path):
    return {file.stem: np.load(file) for file in Path(path).glob("current/*/*.npy")}


def manifest(path):
    return json.loads((Path(path) / "current/checkpoint.json").read_text())


def progress(result, name):
    return [float(value) for value in re.findall(rf"\b{name}=([^,\sM]+)", result.stdout)]


def records(path="dlrm_tf_log.json"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = Path(path).read_text().splitlines()
    assert all(line.startswith("DLLL {") for line in lines)
    return [json.loads(line[5:], parse_constant=refuse) for line in lines]


def results():
    return records()[-1]["data"]


def assert_same(actual, expected, tolerance=0.0):
    """Each array is within `tolerance` of its largest expected value."""
    assert actual.keys() == expected.keys()
    assert expected
    for name, values in expected.items():
        bound = tolerance * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=bound, err_msg=name)
