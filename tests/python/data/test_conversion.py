"""transcode, transcribe and synthetic. TFRecords are checked against TensorFlow's own."""

import json

import numpy as np
import pytest
import yaml

from tests.python.data.support import cardinalities, load, read_yaml, refusal, run, tree


@pytest.fixture(scope="module")
def tf():
    return pytest.importorskip("tensorflow")


def write_csv_dataset(root, cardinality="auto", **replaced):
    files = {
        "train_a": "7,0.1\n0,-65504\n126,1.00048828125001\n",
        "train_b": "0,2,1e-7\n-3,0,5\n0.5,1,6\n",
        "test_a": "shop,age\r\n3.0, 2\r\n",
        "test_b": "0,2,9\n",
    }
    root.mkdir()
    for name, text in (files | replaced).items():
        (root / name).write_text(text)
    spec = {
        "feature_spec": {"shop": {"cardinality": cardinality}, "kind": {"cardinality": 40000}}
        | {"age": {}, "price": None, "y": {}},
        "channel_spec": {
            "categorical": ["kind", "shop"],
            "numerical": ["price", "age"],
            "label": ["y"],
        },
        "source_spec": {},
    }
    chunks = {"a": ["shop", "age"], "b": ["y", "kind", "price"]}
    for split in ("train", "test"):
        spec["source_spec"][split] = [
            {"type": "csv", "features": names, "files": [f"{split}_{part}"]}
            for part, names in chunks.items()
        ]
    (root / "feature_spec.yaml").write_text(yaml.dump(spec))
    return ["transcode", "--input", root, "--output", root.parent / "out"]


def test_transcode_joins_chunks_and_can_run_twice(tmp_path):
    words = write_csv_dataset(tmp_path / "in")
    for _ in range(2):
        run(*words)
    output = tmp_path / "out"
    assert read_yaml(output / "feature_spec.yaml")["feature_spec"] == {
        "cat_0.bin": {"dtype": "int32", "cardinality": 40000},
        "cat_1.bin": {"dtype": "int16", "cardinality": 127},
        "num_0": {"dtype": "float16"},
        "num_1": {"dtype": "float16"},
        "label": {"dtype": "bool"},
    }
    train = load(output, "train")
    assert train.labels.tolist() == [0, 1, 1]
    assert train.ids.tolist() == [[2, 7], [0, 0], [1, 126]]
    expected = np.float16([[1e-7, 0.1], [5, -65504], [6, 1.00048828125001]])
    np.testing.assert_array_equal(train.numerical, expected)
    assert load(output, "test").rows().tolist() == [[0, 9, 2, 2, 3]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"cardinality": 126},
            "train_a', line 3: 'shop' must be an id from 0 to 125, but is '126'",
        ),
        ({"test_a": "-1,2\n"}, "test_a', line 1: 'shop' must be an id"),
        ({"test_a": "1.5,2\n"}, "test_a', line 1: 'shop' must be an id"),
        ({"test_a": "1,65520\n"}, "test_a', line 1: 'age' must be a plain number from -65504"),
        ({"test_a": "1,\n"}, "test_a', line 1: 'age' must be a plain number"),
        ({"test_a": "age,store\n2,3\n"}, "test_a' has no column 'shop'"),
        ({"test_a": "3x,2\n3,2\n"}, "'3x'"),
        ({"train_a": "1,2\n"}, "train_a' ends after 1 rows, but"),
    ],
)
def test_transcode_refuses_with_file_line_and_cause(tmp_path, change, cause):
    assert cause in refusal(*write_csv_dataset(tmp_path / "in", **change))
    assert not (tmp_path / "out").exists()


def labelled(labels):
    return "".join(f"{label},2,9\n" for label in labels)


@pytest.mark.parametrize("labels", ["-1 1 -1", "1 2 1", "no Yes NO", "0 -1 0.0", "ham spam ham"])
def test_transcode_keeps_two_classes_apart(tmp_path, labels):
    labels = labels.split()
    run(*write_csv_dataset(tmp_path / "in", train_b=labelled(labels), test_b=labelled(labels[1:2])))
    assert load(tmp_path / "out", "train").labels.tolist() == [0, 1, 0]
    assert load(tmp_path / "out", "test").labels.tolist() == [1]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ("1 2 3 1", "train_b', line 3: the label '3' is neither '1' nor '2'"),
        ("-1 0 1 1", "the label '1' is neither '-1' nor '0'"),
        ("1 2 1 0", "test_b', line 1: the label '0' is neither"),
        ("2 2 2 2", "every label is '2'"),
        ("1 NA 1 1", "train_b', line 2: the label is missing"),
    ],
)
def test_transcode_refuses_labels_that_are_not_two_classes(tmp_path, labels, cause):
    *train, test = labels.split()
    files = {"train_b": labelled(train), "test_b": labelled([test])}
    assert cause in refusal(*write_csv_dataset(tmp_path / "in", **files))


@pytest.mark.parametrize(
    "text",
    [
        "price,y,kind\n9.5,0,2\n",
        'Export of today\n\n,Kind,note,"PRICE",y\n0,2,a 5" nail,9.5,0\n',
        "kind;price;y\n2;9,5;0\n",
        "label,category,amount\n0,2,9.5\n",
    ],
)
def test_transcode_takes_columns_by_their_names(tmp_path, text):
    run(*write_csv_dataset(tmp_path / "in", test_b=text))
    assert load(tmp_path / "out", "test").rows().tolist() == [[0, 9.5, 2, 2, 3]]


def transcribe(source, source_type, output, output_type, *flags):
    return [
        *["transcribe", "--src_dataset_path", source, "--src_dataset_type", source_type],
        *["--dst_dataset_path", output, "--dst_dataset_type", output_type, *flags],
    ]


def read_records(tf, directory):
    """A tensor for each record; for a multi-hot one, the ids and the offsets."""
    description = json.loads((directory / "format.json").read_text())
    tensors = []
    for record in tf.data.TFRecordDataset(str(directory / "data_0.tfrecords")):
        features = {description["feature_name"]: tf.io.FixedLenFeature([], tf.string)}
        (value,) = tf.io.parse_single_example(record, features).values()
        if description["multihot"]:
            parts = tf.io.parse_tensor(value, tf.string)
            tensors.append([tf.io.parse_tensor(part, tf.int32).numpy() for part in parts])
        else:
            tensors.append(tf.io.parse_tensor(value, description["dtype"]).numpy())
    assert len(tensors) == json.loads((directory.parent / "length.json").read_text())
    return tensors


def write_records(tf, directory, tensors, dtype, features=1, multihot=False):
    """One file for each record, so that data_10 must follow data_9."""
    directory.mkdir(parents=True)
    description = {"format": "tfrecords", "dtype": dtype, "multihot": multihot}
    description |= {"feature_name": "data", "num_features": features, "batches_per_file": 1}
    (directory / "format.json").write_text(json.dumps(description, indent="\t"))
    (directory.parent / "length.json").write_text(str(len(tensors)))
    for number, tensor in enumerate(tensors):
        if multihot:
            tensor = [tf.io.serialize_tensor(np.int32(part)) for part in tensor]
        value = tf.train.BytesList(value=[tf.io.serialize_tensor(tensor).numpy()])
        example = tf.train.Example(features={"feature": {"data": {"bytes_list": value}}})
        with tf.io.TFRecordWriter(str(directory / f"data_{number}.tfrecords")) as writer:
            writer.write(example.SerializeToString())


def test_tensorflow_reads_our_records_and_they_convert_back(tmp_path, tf):
    raw, records, back = (tmp_path / name for name in ("raw", "records", "back"))
    run("synthetic", "--output", raw, "--cardinalities=100,70000", "--batch_size=25")
    run(*transcribe(raw, "tf_raw", records, "split_tfrecords", "--dst_prebatch_size=64"))
    for split in ("train", "test"):
        names = ["label", "numerical", "categorical_0", "categorical_1"]
        columns = [np.concatenate(read_records(tf, records / split / name)) for name in names]
        np.testing.assert_array_equal(np.hstack(columns), load(raw, split).rows())
    run(*transcribe(records, "split_tfrecords", back, "tf_raw"))
    assert tree(back, "*.bin") == tree(raw, "*.bin")


def test_we_read_tensorflows_ragged_records(tmp_path, tf):
    random = np.random.default_rng(0)
    bags = [random.integers(0, 50, random.integers(0, 4) * (i >= 4)).tolist() for i in range(48)]
    labels = random.integers(0, 2, 48, np.int8)
    numerical = random.normal(size=(48, 2)).astype(np.float16)
    ragged = [
        ([i for bag in part for i in bag], np.cumsum([0, *map(len, part)]))
        for part in (bags[first : first + 4] for first in range(0, 48, 4))
    ]
    source = tmp_path / "theirs"
    for split in ("train", "test"):
        write_records(tf, source / split / "label", np.split(labels, 12), "int8")
        write_records(tf, source / split / "numerical", np.split(numerical, 12), "float16", 2)
        write_records(tf, source / split / "categorical_0", ragged, "int32", multihot=True)
    spec = {
        "feature_spec": {"c": {"cardinality": 50, "hotness": 3}, "a": {}, "b": {}, "y": {}},
        "channel_spec": {"categorical": ["c"], "numerical": ["a", "b"], "label": ["y"]},
        "source_spec": None,
    }
    (source / "feature_spec.yaml").write_text(yaml.dump(spec))
    words = transcribe(source, "split_tfrecords", tmp_path / "ours", "split_tfrecords")
    run(*words, "--dst_prebatch_size=7")

    ours = tmp_path / "ours/train"
    assert np.concatenate(read_records(tf, ours / "label")).ravel().tolist() == labels.tolist()
    np.testing.assert_array_equal(np.concatenate(read_records(tf, ours / "numerical")), numerical)
    assert bags == [
        bag.tolist()
        for ids, offsets in read_records(tf, ours / "categorical_0")
        for bag in np.split(ids, offsets[1:-1])
    ]

    assert "'c' is multi-hot" in refusal(*words, "--dst_dataset_type=tf_raw")
    spec["feature_spec"]["c"]["cardinality"] = 5
    (source / "feature_spec.yaml").write_text(yaml.dump(spec))
    assert "data_2.tfrecords', batch 2 (byte 0), value 0: the id" in refusal(*words)


def test_a_generated_spec_drives_transcribe(tmp_path):
    source, output = tmp_path / "spec", tmp_path / "out"
    run("synthetic", "--variant=criteo_t3_synthetic", "--dst", source / "feature_spec.yaml")
    spec = read_yaml(source / "feature_spec.yaml")
    assert spec["source_spec"] is None
    first = {"dtype": "int32", "cardinality": 45833188, "hotness": 1, "alpha": 1.45}
    assert spec["feature_spec"]["cat_0"] == first

    words = transcribe(source, "synthetic", output, "tf_raw", "--src_batch_size=500")
    assert "has no end" in refusal(*words)
    run(*words, "--max_batches_train=4", "--train_only")
    train = load(output, "train")
    assert train.rows().shape == (2000, 40)
    assert len(load(output, "test").labels) == 0
    assert (train.ids.max(axis=0) < cardinalities(output)).all()
    assert train.labels.mean() == pytest.approx(0.5, abs=0.04)
    assert train.numerical.mean(dtype=float) == pytest.approx(0.5, abs=0.01)

    before = tree(output)
    assert "its own input" in refusal(*transcribe(output, "tf_raw", output, "split_tfrecords"))
    assert "exists" in refusal("synthetic", "--dst", output / "feature_spec.yaml")
    assert tree(output) == before


def test_every_subcommand_has_help_and_refuses_a_stray_argument():
    for name in ("csv", "transcode", "transcribe", "synthetic"):
        assert name in run("--help")
        assert run(name, "--help").startswith(f"Usage: roundel data {name} ")
        assert "unexpected argument 'stray'" in refusal(name, "stray")
