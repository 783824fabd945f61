"""Writes Fashion-MNIST as TFRecords in ImageNet's format, to try `roundel resnet` on.

python examples/fashion_mnist_records.py fashion
roundel resnet -np 2 --data_dir=fashion --model_dir=run --config_file=examples/fashion_mnist.yaml
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf
from fashion_mnist import DEBIAN_DATASET, Split, read_split

FILES = 4  # For each split.
# In pixels. ImageNet's crops expect room around the subject, and a garment fills its image: with no
# margin, validation at 32 pixels would see only the middle quarter of each.
MARGIN = 8


def write_split(folder: Path, name: str, split: Split) -> None:
    images, labels = split
    images = np.pad(images, [(0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)])
    for index in range(FILES):
        with tf.io.TFRecordWriter(str(folder / f"{name}-{index:05d}-of-{FILES:05d}")) as writer:
            for image, label in zip(images[index::FILES], labels[index::FILES], strict=True):
                example = tf.train.Example()
                features = example.features.feature
                jpeg = tf.io.encode_jpeg(image[..., None]).numpy()
                features["image/encoded"].bytes_list.value.append(jpeg)
                features["image/class/label"].int64_list.value.append(int(label) + 1)
                writer.write(example.SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(description="Write Fashion-MNIST as TFRecords.")
    parser.add_argument("folder", type=Path, help="where to write them")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    if DEBIAN_DATASET.is_dir():
        train, test = read_split("train"), read_split("t10k")
    else:
        train, test = tf.keras.datasets.fashion_mnist.load_data()
    write_split(folder, "train", train)
    write_split(folder, "validation", test)


if __name__ == "__main__":
    main()
