"""Text classifiers from KerasHub."""

import inspect
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import keras
import keras_hub
import numpy as np

from roundel.errors import UsageError
from roundel.recipes.data.feeds import Feed, TextFeed
from roundel.recipes.data.samples import Input
from roundel.recipes.files import read_json
from roundel.recipes.framework import to_numpy
from roundel.recipes.models.network import Network
from roundel.recipes.models.pretrained import loading, read_config

DEFAULT_LENGTH = 128

# A text is cut to this many characters a token before it is split, so a huge one costs no more.
_CHARACTERS_PER_TOKEN = 64
_WORD_PIECE = ("bert", "distilbert")
# Small enough for tanh to be linear in a transformer's outputs. The head undoes any scale.
PASSING_SCALE = 2**-10


class TextNetwork(Network):
    def __init__(self, whole: Any) -> None:
        features = keras.Model(whole.input, whole.output_dropout.input, name="features")
        super().__init__(whole, features, whole.output_dense, whole.preprocessor.sequence_length)
        self._keys = list(whole.input)
        self.tokenize([""])  # Builds the layers, before several threads can race to.

    def tokenize(self, texts: list[str]) -> Any:
        """Pads only as far as the longest text needs."""
        limit = _CHARACTERS_PER_TOKEN * self.input_size
        tokens = self.whole.preprocessor([each[:limit] for each in texts])
        arrays = {key: to_numpy(tokens[key]).astype(np.int32) for key in self._keys}
        longest = int(np.flatnonzero(arrays["padding_mask"].any(axis=0))[-1]) + 1
        if keras.backend.backend() == "jax":  # It compiles the model anew for each length.
            length = max(16, 1 << (longest - 1).bit_length())
        else:
            length = longest
        return {key: np.ascontiguousarray(each[:, :length]) for key, each in arrays.items()}

    def feed(
        self, inputs: Sequence[Input], augmentations: Collection[str] = (), seed: int = 0
    ) -> Feed:
        return TextFeed(inputs, self.tokenize)

    def synthetic_batch(self, batch_size: int) -> Any:
        return self.tokenize(["a " * self.input_size] * batch_size)


def from_preset(
    folder: Path, tokenizer_folder: Path, with_weights: bool, length: int | None, classes: int
) -> TextNetwork:
    preset = str(folder.resolve())
    with loading(folder):
        backbone = keras_hub.models.Backbone.from_preset(preset, load_weights=with_weights)
    name = type(backbone).__name__.removesuffix("Backbone")
    task = getattr(keras_hub.models, f"{name}TextClassifier", None)
    if task is None:
        raise UsageError(f"KerasHub has no text classifier for the {name} model in {folder}")
    longest = getattr(backbone, "max_sequence_length", None) or length or DEFAULT_LENGTH
    if length and length > longest:
        raise UsageError(f"--max-seq-length is {length}, and this model takes at most {longest}")

    with loading(f"the tokenizer in {tokenizer_folder}"):
        tokenizer_class = task.preprocessor_cls.tokenizer_cls
        if read_config(folder).get("model_type") in _WORD_PIECE:
            tokenizer = _word_piece(tokenizer_class, tokenizer_folder)
        else:
            tokenizer = tokenizer_class.from_preset(str(tokenizer_folder.resolve()))
    if tokenizer.vocabulary_size() > backbone.vocabulary_size:
        raise UsageError(
            f"the tokenizer in {tokenizer_folder} has {tokenizer.vocabulary_size()} tokens, and "
            f"the model only {backbone.vocabulary_size}"
        )
    length = length or min(DEFAULT_LENGTH, longest)
    preprocessor = task.preprocessor_cls(tokenizer, sequence_length=length)
    whole = classifier_on(backbone, task, preprocessor, classes)
    # Loading gives the model an Adam, and warns unless the file has that one's empty state.
    whole.optimizer = keras.optimizers.Adam()
    return TextNetwork(whole)


def classifier_on(backbone: Any, task: Any, preprocessor: Any, classes: int) -> Any:
    settings = {"activation": "softmax", "dropout": 0.0, "compile": False}
    if "hidden_dim" not in inspect.signature(task.__init__).parameters:
        return task(backbone, classes, preprocessor, **settings)
    whole = task(backbone, classes, preprocessor, hidden_dim=2 * backbone.hidden_dim, **settings)
    _pass_through(whole.pooled_dense)
    return whole


def _pass_through(layer: Any) -> None:
    """Makes a hidden layer hand on the first token's vector, where random weights would blur it.

    The classifiers of DistilBERT and RoBERTa have such a layer, with a fixed activation and no
    pretrained weights. It gets each value with both signs, so that ReLU loses none.
    """
    identity = PASSING_SCALE * np.eye(layer.units // 2, dtype=np.float32)
    layer.set_weights([np.hstack([identity, -identity]), np.zeros(layer.units, np.float32)])
    layer.trainable = False


def _word_piece(tokenizer_class: Any, folder: Path) -> Any:
    """KerasHub's own loader needs files that many models lack, and leaves accents on."""
    settings_file = folder / "tokenizer_config.json"
    settings = read_json(settings_file) if settings_file.is_file() else {}
    if (folder / "vocab.txt").is_file():
        vocabulary = (folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    elif (folder / "tokenizer.json").is_file():
        model = read_json(folder / "tokenizer.json")["model"]
        if model.get("type", "WordPiece") != "WordPiece":
            raise UsageError(f"{folder} has a {model['type']} tokenizer; BERT needs WordPiece")
        vocabulary = sorted(model["vocab"], key=model["vocab"].get)
    else:
        raise UsageError(f"{folder} has no vocab.txt or tokenizer.json; give --hf_bert_tokenizer")
    lowercase = settings.get("do_lower_case", True)
    strips = settings.get("strip_accents")
    return tokenizer_class(
        vocabulary, lowercase=lowercase, strip_accents=lowercase if strips is None else strips
    )
