"""Roundel's exceptions, sorted by what the caller can do about them."""

__all__ = [
    "CollectiveError",
    "MismatchError",
    "NotInitializedError",
    "PeerLostError",
    "ShutdownError",
    "UsageError",
]


class UsageError(ValueError):
    """This rank's arguments or settings are wrong. Fix the call; the job stays usable."""


class CollectiveError(RuntimeError):
    """A collective could not be completed."""


class MismatchError(CollectiveError):
    """The ranks' calls do not fit together. Every member gets it; the job stays usable."""


class PeerLostError(CollectiveError):
    """The rank `rank` died, froze, left, never came or is deadlocked. Its sets are unusable."""

    def __init__(self, message: str, rank: int = -1) -> None:
        super().__init__(message)
        self.rank = rank


class ShutdownError(CollectiveError):
    """This rank shut down before the operation could finish."""


class NotInitializedError(CollectiveError, ValueError):
    """Roundel was used before `init` or after `shutdown`.

    Horovod raises a ValueError for queries and a RuntimeError for collectives, so this is both.
    """

    def __init__(self, message: str = "Horovod has not been initialized; use hvd.init().") -> None:
        super().__init__(message)


class HostsUpdatedInterrupt(RuntimeError):
    """A commit raises it when the hosts are to change. It must reach `elastic.run`."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class VersionMismatchError(ImportError):
    """The installed framework lacks a private name on which a feature in use relies."""
