"""Elastic training for PyTorch. See docs/elastic.md."""

from roundel.elastic import ObjectState, State, run
from roundel.torch.elastic.sampler import ElasticSampler
from roundel.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
