"""Embedding tables that are sharded over the ranks. See docs/embeddings.md."""

from roundel.sharded_tables import DistEmbeddingStrategy
from roundel.torch.embedding._distributed import DistributedEmbedding
from roundel.torch.embedding._layers import Embedding, IntegerLookup, embedding_lookup
from roundel.torch.embedding._training import DistributedOptimizer, broadcast_variables

__all__ = [
    "DistEmbeddingStrategy",
    "DistributedEmbedding",
    "DistributedOptimizer",
    "Embedding",
    "IntegerLookup",
    "broadcast_variables",
    "embedding_lookup",
]
