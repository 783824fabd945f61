"""Horovod's names for Roundel's exceptions."""

from roundel.errors import CollectiveError as HorovodInternalError
from roundel.errors import HostsUpdatedInterrupt
from roundel.errors import VersionMismatchError as HorovodVersionMismatchError

__all__ = ["HorovodInternalError", "HorovodVersionMismatchError", "HostsUpdatedInterrupt"]
