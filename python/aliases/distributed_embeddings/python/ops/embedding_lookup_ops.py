"""The function of `roundel.tensorflow.embedding` that looks up and pools."""

from roundel.tensorflow.embedding import embedding_lookup

__all__ = ["embedding_lookup"]
