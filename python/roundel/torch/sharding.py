"""A shard that a DataLoader recognises as an iterable dataset."""

from torch.utils.data import IterableDataset

from roundel.sharding import StreamedShard


class IterableShard(StreamedShard, IterableDataset):  # type: ignore[misc]
    pass
