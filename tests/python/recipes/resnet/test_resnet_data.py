import gzip
import io
import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import roundel
from roundel.errors import UsageError
from roundel.recipes.resnet.plan import make_plan
from roundel.recipes.resnet.records import Piece, count_records, find_files, share
from tests.python.recipes.resnet import support


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 9), st.data())
def test_shares_are_even_and_hold_each_record_once(lengths, ranks, data):
    def records(pieces):
        return [(each.path, each.first + n) for each in pieces for n in range(each.length)]

    files = [Piece(str(index), 0, length) for index, length in enumerate(lengths)]
    total = data.draw(st.integers(0, sum(lengths)))
    shares = [records(share(files, total, rank, ranks)) for rank in range(ranks)]
    assert list(itertools.chain(*shares)) == records(files)[:total]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_stray_files_are_skipped_and_damaged_ones_named(colours, tmp_path):
    folder = shutil.copytree(colours, tmp_path / "data[1]")
    (folder / "train-00000-of-00003.idx").write_text("0 1234\n1234 5678\n")
    (folder / "train_images").mkdir()
    config, notices = support.configured({"train_dataset.data_dir": str(folder)}), []
    paths = find_files(config, "train_dataset", notices.append)
    assert list(map(count_records, paths)) == [40, 3, 22]
    assert notices == [f"skipped, as they hold no TFRecords: {folder}/train-00000-of-00003.idx"]

    path = folder / "train-00001-of-00003"
    whole = path.read_bytes()
    for content, record in ((whole[:-1], 3), (whole + bytes(32), 4), (whole + b"\n", 4)):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=f"00003 is cut short or damaged at record {record}"):
            count_records(str(path))
    path.write_bytes(gzip.compress(whole))
    with pytest.raises(UsageError, match="train-00001-of-00003 is compressed"):
        find_files(config, "train_dataset", notices.append)


def pipeline_for(folder, split, *overrides):
    from roundel.recipes.resnet.pipeline import Pipeline

    config = support.configured(support.SMALL, {"train_dataset.data_dir": str(folder)}, *overrides)
    return Pipeline(config, getattr(make_plan(config, roundel.size(), print), split))


@pytest.fixture(scope="module")
def numbered(job, tmp_path_factory):
    """Each example has a label of its own."""

    def write(folder):
        image = np.zeros((9, 9, 3), np.uint8)
        files = {"train-0": range(1, 20), "train-1": [20], "train-2": range(21, 25)}
        for name, labels in (files | {"validation-0": range(1, 12)}).items():
            if roundel.rank() == 0:
                support.write_records(folder / name, [(image, label) for label in labels])

    folder = tmp_path_factory.mktemp("numbered")
    job.run(write, folder)
    return folder


def labels_of(folder, split, overrides, first_step=0):
    pipeline = pipeline_for(folder, split, {"train_dataset.num_classes": 24}, overrides)
    if split == "validation":
        batches = pipeline.validation_batches()
    else:
        batches = itertools.islice(pipeline.training_batches(first_step), 6 - first_step)
    return [labels.numpy().tolist() for _, labels in batches]


@pytest.mark.parametrize("cache", [False, True])
def test_each_epoch_has_each_example_once_in_a_new_order(job, numbered, cache):
    overrides = {"train_dataset.cache": cache}
    seen = np.array(job.run(labels_of, numbered, "train", overrides))  # Rank, step, example.
    for epoch in (seen[:, :3], seen[:, 3:]):
        assert sorted(epoch.ravel()) == list(range(24))
    assert seen[:, :3].tolist() != seen[:, 3:].tolist()
    assert job.run(labels_of, numbered, "train", overrides, first_step=4) == seen[:, 4:].tolist()


@pytest.mark.parametrize(
    ("overrides", "count"),
    [({}, 11), ({"evaluation.steps": 1}, 10), ({"validation_dataset.num_examples": 1}, 1)],
)
def test_validation_has_each_example_once(job, numbered, overrides, count):
    batches = itertools.chain(*job.run(labels_of, numbered, "validation", overrides))
    assert list(itertools.chain(*batches)) == list(range(count))


def first_images(folder, examples, split, overrides):
    if roundel.rank() == 0:
        for name in ("train-0", "validation-0"):
            support.write_records(folder / name, examples)
    roundel.barrier()
    pipeline = pipeline_for(folder, split, {"train_dataset.image_size": 32}, overrides)
    batches = pipeline.training_batches(0) if split == "train" else pipeline.validation_batches()
    return next(batches)[0].numpy()


def encoded(image, mode, kind):
    buffer = io.BytesIO()
    Image.fromarray(image).convert(mode).save(buffer, kind, quality=100, subsampling=0)
    return buffer.getvalue()


#: Red tells a pixel's row, and green its column.
RAMPS = np.stack([*np.mgrid[:64, :101] * 2, np.zeros((64, 101))], axis=-1).astype(np.uint8)


def test_validation_takes_the_central_square_of_any_kind_of_image(job, tmp_path):
    kinds = [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("L", "JPEG")]
    examples = [(encoded(RAMPS, *kind), 1) for kind in kinds]
    overrides = {"train_dataset.batch_size": 2}
    images = np.concatenate(job.run(first_images, tmp_path, examples, "validation", overrides))
    # The side is int(32 / 64 * 64), so no resizing blurs the offsets (64 - 32 + 1) // 2 and 35.
    centre = RAMPS[16:48, 35:67]
    np.testing.assert_array_equal(images[2], centre)
    np.testing.assert_allclose(images[:2], [centre] * 2, atol=4)
    grey = np.array(Image.fromarray(centre).convert("L").convert("RGB"))
    np.testing.assert_allclose(images[3], grey, atol=2)


def test_training_takes_random_crops_and_flips(job, tmp_path):
    examples, overrides = [(encoded(RAMPS, "RGB", "PNG"), 1)] * 80, {"train_dataset.batch_size": 40}
    images = np.concatenate(job.run(first_images, tmp_path, examples, "train", overrides))
    heights = (images[:, -1, 0, 0] - images[:, 0, 0, 0]) / 2 + 1
    widths = (images[:, 0, -1, 1] - images[:, 0, 0, 1]) / 2
    assert 25 < np.sum(widths < 0) < 55
    widths = np.abs(widths) + 1
    areas = heights * widths / (64 * 101)
    assert 0.09 < areas.min() < 0.2
    assert areas.max() > 0.5
    assert np.all((widths / heights > 0.7) & (widths / heights < 1.4))
    assert len({image.tobytes() for image in images}) > 75


@pytest.mark.long
def test_randaugment_changes_the_images(job, tmp_path):
    examples = [(encoded(RAMPS, "RGB", "PNG"), 1)] * 8
    plain, augmented = (
        job.run(first_images, tmp_path, examples, "train", {"train_dataset.augmenter.name": name})[
            0
        ]
        for name in (None, "randaugment")
    )
    assert plain.shape == augmented.shape
    assert np.abs(plain - augmented).mean() > 0.5
    assert 0 <= augmented.min() <= augmented.max() <= 255


@pytest.mark.long
def test_a_data_set_that_tensorflow_datasets_prepared(job, tmp_path):
    def prepare():
        import tensorflow_datasets as tfds

        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(num_classes=24),
        }
        examples = [(n, {"image": RAMPS, "label": n}) for n in range(9)]
        if roundel.rank() == 0:
            tfds.dataset_builders.store_as_tfds_dataset(
                *("ramps", "1.0.0", tfds.features.FeaturesDict(features)),
                split_datasets={"train": examples, "test": examples[:5]},
                data_dir=str(tmp_path),
            )

    job.run(prepare)
    overrides = {
        "train_dataset": {"builder": "tfds", "name": "ramps"},
        "validation_dataset": {"builder": "tfds", "split": "test"},
    }
    batches = itertools.chain(*job.run(labels_of, tmp_path, "validation", overrides))
    assert sorted(itertools.chain(*batches)) == list(range(5))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("image", "validation-0, record 4: Unknown image file format"),
        ("label", "validation-0, record 4: labels must be from 1 to 3, not 0"),
        ("checksum", "validation-0 cannot be read: corrupted record"),
    ],
)
def test_a_bad_record_is_named(job, tmp_path, fault, message):
    def read():
        examples = [(RAMPS, 1)] * 8
        examples[3] = {"image": (b"<html>", 1), "label": (RAMPS, 0)}.get(fault, examples[3])
        if roundel.rank() == 0:
            support.write_records(tmp_path / "train-0", examples)
            content = bytearray((tmp_path / "train-0").read_bytes())
            content[100] ^= fault == "checksum"
            (tmp_path / "validation-0").write_bytes(content)
        roundel.barrier()
        try:
            batch = {"validation_dataset.batch_size": 2}
            list(pipeline_for(tmp_path, "validation", batch).validation_batches())
        except UsageError as error:
            return str(error)

    assert f"{tmp_path}/{message}" in job.run(read)[0]
