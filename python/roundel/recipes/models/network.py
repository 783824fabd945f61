"""What training and inference need of a model, whatever it takes as input."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from roundel.recipes.data.feeds import Feed
from roundel.recipes.data.samples import Input
from roundel.recipes.framework import to_numpy

#: The kernel and the bias that make logits of features.
Affine = tuple[NDArray[Any], NDArray[Any]]


class Network(ABC):
    """A backbone that makes a vector of each prepared input, and a dense softmax layer on it."""

    def __init__(self, whole: Any, features: Any, output_layer: Any, input_size: int) -> None:
        #: Takes raw images or texts, and consists of nothing that Keras and KerasHub lack.
        self.whole = whole
        #: Takes what a feed prepares.
        self.features = features
        self.input_size = input_size
        self.output_layer = output_layer

    @abstractmethod
    def feed(
        self, inputs: Sequence[Input], augmentations: Collection[str] = (), seed: int = 0
    ) -> Feed: ...

    @abstractmethod
    def synthetic_batch(self, batch_size: int) -> Any:
        """A prepared batch of the largest inputs that the model takes."""

    @property
    def affine(self) -> Affine:
        kernel, bias = self.output_layer.get_weights()
        return kernel, bias

    @affine.setter
    def affine(self, value: Affine) -> None:
        self.output_layer.set_weights(list(value))

    def fingerprint(self) -> str:
        """Tells these pretrained weights from others of the same name, by the start of each."""
        starts = (to_numpy(each).ravel()[:256].tobytes() for each in self.features.weights)
        return hashlib.sha256(b"".join(starts)).hexdigest()

    def classifier(self) -> Any:
        """The model from prepared inputs to probabilities."""
        import keras

        return keras.Model(self.features.input, self.output_layer(self.features.output))


@dataclass(frozen=True)
class ModelOptions:
    model_name: str
    weights: str | None = None
    image_size: int | None = None
    resize: str | None = None
    max_seq_length: int | None = None
    hf_bert_tokenizer: str | None = None
