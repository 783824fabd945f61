"""The names of NVIDIA's distributed-embeddings for `roundel.tensorflow.embedding`."""

from distributed_embeddings.python.layers import dist_model_parallel
from roundel.tensorflow.embedding import Embedding, IntegerLookup, embedding_lookup

__all__ = ["Embedding", "IntegerLookup", "dist_model_parallel", "embedding_lookup"]

# The release whose interface this is.
__version__ = "1.0.0"
