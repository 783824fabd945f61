"""Keeps the contenders off the network, and from outliving the driver."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None)


def leave_the_network() -> None:
    """Moves this process to a network namespace with only loopback, where the system allows it.

    The peers are told to use loopback in any case, but MPI's launchers listen on every address.
    """
    if os.geteuid() == 0:
        if _libc.unshare(CLONE_NEWNET) != 0:
            return
    elif not _try_in_child() or not _enter_as_user():
        return
    _raise_loopback()


def _enter_as_user() -> bool:
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
        return False
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return True


def _try_in_child() -> bool:
    """Some systems grant a user namespace but no rights in it, and there is no way back out."""
    child = os.fork()
    if child == 0:
        status = 1
        try:
            if _enter_as_user():
                _raise_loopback()
                status = 0
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def _raise_loopback() -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def die_with_parent() -> None:
    _libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
