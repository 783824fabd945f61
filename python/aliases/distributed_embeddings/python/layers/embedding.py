"""The layers of `roundel.tensorflow.embedding` that stay on one rank."""

from roundel.tensorflow.embedding import Embedding, IntegerLookup

__all__ = ["Embedding", "IntegerLookup"]
