"""Embedding tables that are sharded over the ranks, as Keras layers. See docs/embeddings.md."""

from roundel.sharded_tables import DistEmbeddingStrategy
from roundel.tensorflow.embedding._distributed import DistributedEmbedding
from roundel.tensorflow.embedding._layers import Embedding, IntegerLookup, embedding_lookup
from roundel.tensorflow.embedding._training import (
    BroadcastGlobalVariablesCallback,
    DistributedGradientTape,
    DistributedOptimizer,
    broadcast_variables,
)

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "DistEmbeddingStrategy",
    "DistributedEmbedding",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Embedding",
    "IntegerLookup",
    "broadcast_variables",
    "embedding_lookup",
]
