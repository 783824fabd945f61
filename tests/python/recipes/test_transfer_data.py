"""Folders, photos, labels and splits."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from roundel.errors import UsageError
from roundel.recipes.data import images
from roundel.recipes.data.images import UnreadableError, augment, load_image
from roundel.recipes.data.samples import Samples, index_labels
from roundel.recipes.data.sources import DataOptions, read_dataset, read_unlabelled
from roundel.recipes.data.tables import TableOptions
from roundel.recipes.models.catalog import IMAGES, TEXT
from tests.python.recipes import kit

WHITE, BLACK, RED, BLUE = (255, 255, 255), (0, 0, 0), (255, 0, 0), (0, 0, 255)


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def listed(root):
    dataset = read_dataset(DataOptions(root), IMAGES)
    return {
        split: [
            (str(path.relative_to(root)), dataset.class_names[label])
            for path, label in zip(samples.inputs, samples.labels, strict=True)
        ]
        for split, samples in dataset.splits.items()
    }


def test_strays_are_skipped_and_named(tmp_path, capsys):
    wanted = ["cat/A.JPG", "cat/more/b.Png", "dog/c.jpeg", "dog/d.webp"]
    strays = ["LICENSE.txt", "cover.jpg", "cat/notes.md", "docs/readme.txt"]
    hidden = [".git/x.png", "cat/._A.JPG", "dog/Thumbs.db", "__MACOSX/cat/A.JPG"]
    tree(tmp_path, *wanted, *strays, *hidden, "out/m/1/model_info.json", "out/m/1/curves.png")
    (tmp_path / "dog" / "up").symlink_to(tmp_path)
    assert listed(tmp_path) == {"train": [(each, each[:3]) for each in wanted]}
    err = capsys.readouterr().err
    assert "skipped 4 stray files" in err
    assert all(each in err for each in strays)


def test_folders_for_splits(tmp_path):
    tree(tmp_path, "Train/a/1.png", "Train/b/2.png", "val/b/3.png", "test/unlabelled.png")
    assert listed(tmp_path) == {
        "train": [("Train/a/1.png", "a"), ("Train/b/2.png", "b")],
        "validation": [("val/b/3.png", "b")],
    }


def test_a_class_may_be_called_train(tmp_path):
    tree(tmp_path, "bus/1.png", "train/2.png")
    assert listed(tmp_path) == {"train": [("bus/1.png", "bus"), ("train/2.png", "train")]}


def test_depth_is_limited(tmp_path):
    with pytest.raises(UsageError, match="deeper than the limit of 32"):
        listed(tree(tmp_path, "a/" * 40 + "1.png"))


def test_texts_in_class_folders_and_images_in_a_table(tmp_path):
    tree(tmp_path, "neg/1.txt", "pos/2.TXT", "x/1.png", "x/2.png")
    assert read_dataset(DataOptions(tmp_path), TEXT).splits["train"].inputs == [
        "neg/1.txt",
        "pos/2.TXT",
    ]
    (tmp_path / "list.csv").write_text("label,file\na,x\\1.png\nb,x/2.png\n")
    samples = read_dataset(DataOptions(dataset_file=tmp_path / "list.csv"), IMAGES).splits["train"]
    assert samples.inputs == [tmp_path / "x/1.png", tmp_path / "x/2.png"]


def test_a_folder_of_tables_gets_a_hint(tmp_path):
    with pytest.raises(UsageError, match=r"to read 'train\.csv', give --dataset-file"):
        read_dataset(DataOptions(tree(tmp_path, "train.csv")), TEXT)


def test_lines_of_a_text_file_are_whole_inputs(tmp_path):
    (tmp_path / "in.txt").write_bytes(b'text\r\na, "b\r\n\r\nc\xe2\x80\xa8d\r\n')
    names, _ = read_unlabelled(tmp_path / "in.txt", TableOptions(), TEXT, [])
    assert names == ["text", 'a, "b', "c\u2028d"]


def palette_with_transparency():
    image = Image.new("P", (8, 8))
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.jpg", Image.new("L", (8, 8), 100), (100, 100, 100)),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), RED),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), WHITE),
        ("half.png", Image.new("RGBA", (8, 8), (255, 0, 0, 128)), (255, 127, 127)),
        ("clear-grey.png", Image.new("LA", (8, 8), (0, 0)), WHITE),
        ("palette.png", palette_with_transparency(), WHITE),
        ("deep.png", Image.new("I;16", (8, 8), 32896), (128, 128, 128)),
        ("float.tiff", Image.new("F", (8, 8), 0.5), (128, 128, 128)),
        ("bits.bmp", Image.new("1", (8, 8), 1), WHITE),
        ("large.jpg", Image.new("RGB", (400, 400), BLUE), BLUE),
    ],
)
def test_colour_modes(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    misnamed = shutil.copy(tmp_path / name, tmp_path / "misnamed.gif")
    for source in (tmp_path / name, misnamed, misnamed.read_bytes()):
        np.testing.assert_allclose(load_image(source, 4), np.tile(colour, (4, 4, 1)), atol=2)


def test_a_photo_is_turned_upright_and_keeps_its_proportions(tmp_path):
    stored = Image.new("RGB", (64, 32), BLUE)
    stored.paste(RED, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise: what is stored on the left is the top.
    stored.save(tmp_path / "a.jpg", exif=exif)
    padded = load_image(tmp_path / "a.jpg", 16)
    np.testing.assert_allclose(
        padded[[2, 13, 2, 13], [8, 8, 3, 12]], [RED, BLUE, BLACK, BLACK], atol=4
    )
    cropped = load_image(tmp_path / "a.jpg", 16, crops=True)
    np.testing.assert_allclose(cropped[[0, 15], [0, 15]], [RED, BLUE], atol=4)


def test_unreadable_images_say_why(tmp_path, monkeypatch):
    whole = tmp_path / "whole.jpg"
    Image.fromarray(kit.coloured(RED, np.random.default_rng(0), (64, 64))).save(whole)
    os.mkfifo(tmp_path / "pipe.jpg")
    for source, reason in (
        (whole.read_bytes()[:900], "truncated"),
        (b"<html>", "not an image"),
        (tmp_path / "gone.jpg", "No such file"),
        (tmp_path / "pipe.jpg", "not a regular file"),
    ):
        with pytest.raises(UnreadableError, match=reason):
            load_image(source, 8)
    monkeypatch.setattr(images, "MAX_PIXELS", 4095)
    with pytest.raises(UnreadableError, match="limit of 4095 pixels"):
        load_image(whole, 8)


def test_augmentations():
    pixels = np.zeros((41, 41, 3), np.uint8)
    pixels[11:14, 11:14] = 255  # 11.3 pixels from the centre.

    def spots(kind):
        seen = (augment(pixels, [kind], np.random.default_rng(seed)) for seed in range(40))
        return np.array([np.argwhere(each[..., 0] > 100).mean(axis=0) - 20 for each in seen])

    assert set(map(tuple, spots("hflip"))) == {(-8, -8), (-8, 8)}
    assert set(map(tuple, spots("vflip"))) == {(-8, -8), (8, -8)}
    assert len(set(map(tuple, spots("hvflip")))) == 4
    np.testing.assert_allclose(np.hypot(*spots("rotate").T), 11.3, atol=0.6)
    assert len(set(map(tuple, np.sign(spots("rotate") + 0.01)))) == 4
    zoomed = spots("zoom") / -8
    assert 0.7 < zoomed.min() < 0.85 < 1.3 < zoomed.max() < 1.5


def indexed(train, names=None, **others):
    splits = {key: (labels, labels) for key, labels in {"train": train, **others}.items()}
    dataset = index_labels(splits, names)
    return dataset.class_names, [each.labels.tolist() for each in dataset.splits.values()]


def test_labels():
    assert indexed(["b", "a"], validation=["b"]) == (["a", "b"], [[1, 0], [1]])
    assert indexed(["10", "2.0", "2", "-1"]) == (["-1", "2", "10"], [[2, 1, 1, 0]])
    assert indexed(["01", "02"], validation=["2"]) == (["01", "02"], [[0, 1], [1]])
    assert indexed(["1", "0"], ["neg", "pos"]) == (["neg", "pos"], [[1, 0]])
    assert indexed(["neg", "pos"], ["pos", "neg"]) == (["pos", "neg"], [[1, 0]])
    assert indexed(["\u00e9", "e\u0301", "f"])[1] == [[1, 1, 0]]


@pytest.mark.parametrize(
    ("arguments", "others", "message"),
    [
        ((["a", "b"],), {"validation": ["c"]}, "validation data has the labels 'c'"),
        ((["a", "b"],), {"validation": ["0"]}, "validation data has the labels '0'"),
        ((["1", "2"], ["neg", "pos"]), {}, "labels '2', which are not among"),
        ((["0"], ["1", "2"]), {}, "labels '0'"),
        (([f"text {at}" for at in range(50)],), {}, "is that the right column"),
    ],
)
def test_labels_that_fit_no_class(arguments, others, message):
    with pytest.raises(UsageError, match=message):
        indexed(*arguments, **others)


@pytest.mark.parametrize("seed", range(20))
def test_a_quarter_of_each_class_is_held_out(seed):
    random = np.random.default_rng(seed)
    labels = random.integers(0, 6, random.integers(2, 200))
    train, held = Samples(list(range(len(labels))), labels).hold_out(seed)
    assert sorted([*train.inputs, *held.inputs]) == list(range(len(labels)))
    assert held.labels.tolist() == labels[held.inputs].tolist()
    assert set(train.labels) == set(labels)
    assert (
        np.abs(np.bincount(held.labels, minlength=6) - np.bincount(labels, minlength=6) / 4).max()
        < 1
    )
