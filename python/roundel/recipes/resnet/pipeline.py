"""Turns a rank's share of the records into batches of images, with pixels from 0 to 255."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import roundel
from roundel.errors import UsageError
from roundel.recipes.resnet.config import Config
from roundel.recipes.resnet.plan import Split
from roundel.recipes.resnet.records import Piece, share

Batch = tuple[Any, Any]

_FILES_AT_ONCE = 10
_CROP_PADDING = 32
#: For each builder, the features that hold the image and the label, and the first label.
_FEATURES = {"records": ("image/encoded", "image/class/label", 1), "tfds": ("image", "label", 0)}

#: AutoGraph would take seconds to rewrite functions that have no Python control flow on tensors.
_as_it_is = tf.autograph.experimental.do_not_convert


def random_window(shape: Any, seed: Any) -> Any:
    """Top, left, height and width."""
    begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        shape,
        bounding_boxes=[[[0.0, 0.0, 1.0, 1.0]]],
        seed=seed,
        min_object_covered=0.1,
        aspect_ratio_range=(0.75, 1.33),
        area_range=(0.05, 1.0),
        max_attempts=100,
    )
    return tf.concat([begin[:2], size[:2]], axis=0)


def central_window(shape: Any, image_size: int) -> Any:
    side = tf.maximum(tf.reduce_min(shape[:2]) * image_size // (image_size + _CROP_PADDING), 1)
    return tf.concat([(shape[:2] - side + 1) // 2, [side, side]], axis=0)


def _decode_window(encoded: Any, choose: Callable[[Any], Any], channels: int) -> Any:
    def jpeg() -> Any:  # Decodes only the part that is kept.
        window = choose(tf.image.extract_jpeg_shape(encoded))
        return tf.image.decode_and_crop_jpeg(encoded, window, channels=channels)

    def other() -> Any:  # ImageNet has a PNG among its JPEGs.
        image = tf.io.decode_image(encoded, channels=channels, expand_animations=False)
        top, left, height, width = tf.unstack(choose(tf.shape(image)), 4)
        return image[top : top + height, left : left + width]

    return tf.ensure_shape(tf.cond(tf.io.is_jpeg(encoded), jpeg, other), [None, None, channels])


def _read(pieces: list[Piece]) -> Any:
    """Yields each record with its file and its number there, in an order that never varies."""

    def read_piece(path: Any, first: Any, length: Any) -> Any:
        records = tf.data.TFRecordDataset(path).skip(first).take(length).enumerate(first + 1)
        return records.map(lambda number, record: (record, path, number))

    paths, firsts, lengths = zip(*pieces, strict=True)
    columns = list(paths), np.array(firsts, np.int64), np.array(lengths, np.int64)
    return tf.data.Dataset.from_tensor_slices(columns).interleave(
        read_piece, cycle_length=_FILES_AT_ONCE, num_parallel_calls=tf.data.AUTOTUNE
    )


def _cause(error: Any) -> str:
    return re.sub(r"\{\{.*?\}\}|\[\[.*|\[Op:.*", "", error.message, flags=re.DOTALL).strip()


class Pipeline:
    """One split, as this rank sees it."""

    def __init__(self, config: Config, split: Split) -> None:
        self._split = split
        self._settings = config.section(split.section)
        self._seed = config["train.seed"]
        self._options = tf.data.Options()
        if threads := config["runtime.dataset_num_private_threads"]:
            self._options.threading.private_threadpool_size = threads
        self._cached: Any = None

    def training_batches(self, first_step: int) -> Iterator[Batch]:
        """Never ends. A step's batch depends only on the seed, the step and the number of ranks."""
        if not self._split.files:
            yield from itertools.repeat(self._zeros(self._split.batch))
        pass_steps = self._split.records // (self._split.batch * roundel.size())
        first_pass, done = divmod(first_step, pass_steps)
        for number in itertools.count(first_pass):
            yield from self._training_pass(number, done, pass_steps)
            done = 0

    def validation_batches(self) -> Iterator[Batch]:
        """Over all ranks, each example comes once. A rank may have none."""
        split = self._split
        files = split.files or [Piece("", 0, split.examples)]
        pieces = share(files, split.examples, roundel.rank(), roundel.size())
        if not split.files:
            count = sum(piece.length for piece in pieces)
            for start in range(0, count, split.batch):
                yield self._zeros(min(split.batch, count - start))
        elif pieces:
            yield from self._batches(pieces, self._records(pieces), seed=None)

    def _zeros(self, count: int) -> Batch:
        size, channels = self._settings["image_size"], self._settings["num_channels"]
        return tf.zeros([count, size, size, channels]), tf.zeros([count], tf.int64)

    def _records(self, pieces: list[Piece]) -> Any:
        if not self._settings["cache"]:
            return _read(pieces)
        if self._cached is None:
            self._cached = _read(pieces).cache()
        return self._cached

    def _training_pass(self, number: int, done: int, steps: int) -> Iterator[Batch]:
        split, rank = self._split, roundel.rank()
        # Files change hands at each pass, unless a rank keeps its share in memory.
        dealer = np.random.default_rng([self._seed, 0 if self._settings["cache"] else number])
        files = [split.files[index] for index in dealer.permutation(len(split.files))]
        pieces = share(files, split.records, rank, roundel.size())
        seed = int(np.random.default_rng([self._seed, number, rank, 1]).integers(1, 2**31))
        buffer = min(self._settings["shuffle_buffer_size"], split.records)
        records = self._records(pieces).shuffle(buffer, seed, reshuffle_each_iteration=False)
        return self._batches(pieces, records.take(steps * split.batch), seed, done)

    def _batches(
        self, pieces: list[Piece], records: Any, seed: int | None, done: int = 0
    ) -> Iterator[Batch]:
        """Training has a `seed`. The first `done` batches are skipped without being decoded."""
        size, numbered = self._split.batch, records.enumerate()

        def example(position: Any, entry: Any) -> Batch:
            return self._example(entry[0], seed, position)

        batches = numbered.skip(done * size).map(_as_it_is(example), tf.data.AUTOTUNE).batch(size)
        if seed is not None and self._settings["augmenter.name"]:
            batches = batches.map(_as_it_is(lambda x, y: (self._augmenter(x), y)))
        try:
            for batch in batches.prefetch(2).with_options(self._options):
                yield batch
                done += 1
        except tf.errors.OpError as error:
            failed = numbered.skip(done * size).take(size)
            raise UsageError(self._blame(failed, pieces) or _cause(error)) from None

    @functools.cached_property
    def _augmenter(self) -> Any:
        with tf.init_scope():
            return keras.layers.RandAugment(
                num_ops=self._settings["augmenter.params.num_layers"],
                factor=self._settings["augmenter.params.magnitude"] / 30,
                seed=self._seed + roundel.rank(),
                dtype="float32",
            )

    def _example(self, record: Any, seed: int | None, position: Any) -> Batch:
        image_key, label_key, first = _FEATURES[self._settings["builder"]]
        features = {
            image_key: tf.io.FixedLenFeature([], tf.string),
            label_key: tf.io.FixedLenFeature([], tf.int64),
        }
        parsed = tf.io.parse_single_example(record, features)
        encoded, label = parsed[image_key], parsed[label_key]
        last = first + self._settings["num_classes"] - 1
        complaint = [f"labels must be from {first} to {last}, not", label]
        with tf.control_dependencies([tf.Assert((first <= label) & (label <= last), complaint)]):
            label = label - first

        size, channels = self._settings["image_size"], self._settings["num_channels"]
        if seed is None:
            image = _decode_window(encoded, lambda shape: central_window(shape, size), channels)
        else:
            crop_seed, flip_seed = ([seed, 2 * position + each] for each in (0, 1))
            image = _decode_window(encoded, lambda shape: random_window(shape, crop_seed), channels)
            image = tf.image.stateless_random_flip_left_right(image, flip_seed)
        return tf.image.resize(image, [size, size]), label

    def _blame(self, failed: Any, pieces: list[Piece]) -> str | None:
        """TensorFlow's errors name no record, so the batch that failed is read again."""
        try:
            entries = [entry for _, entry in failed]
        except tf.errors.OpError:
            entries = []
            for piece in pieces:
                try:
                    tf.data.TFRecordDataset(piece.path).reduce(0, lambda count, _: count + 1)
                except tf.errors.OpError as error:
                    return f"{piece.path} cannot be read: {_cause(error)}"
        for record, path, number in entries:
            try:
                self._example(record, None, 0)
            except tf.errors.OpError as error:
                cause = re.sub(r".*b'(labels .*)'\s+", r"\1 ", _cause(error), flags=re.DOTALL)
                return f"{path.numpy().decode()}, record {int(number)}: {cause}"
        return None
