"""One rank of a contender. It stays up and runs the driver's commands, which are JSON."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import signal
import sys
import traceback
from multiprocessing.connection import Client
from typing import Any

PR_SET_PDEATHSIG = 1


def serve(address: str, rank_variable: str) -> None:
    # A stopped process would not see its socket close, and so would outlive a killed driver.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = Client(address)

    def send(**message: Any) -> None:
        connection.send_bytes(json.dumps(message).encode())

    rank = int(os.environ[rank_variable])
    send(pid=os.getpid())
    setup = json.loads(connection.recv_bytes())
    # Threads inherit the mask, so it is set before any import can start one.
    os.sched_setaffinity(0, setup.pop("cpus")[rank])
    from workloads.commands import Commands

    try:
        commands = Commands(rank=rank, **setup)
    except ModuleNotFoundError as error:
        send(result={"missing": str(error)})
        return
    # Otherwise a full collection walks all of a framework's modules inside somebody's block.
    gc.freeze()
    send(result={"version": commands.library.version})

    while True:
        try:
            request = json.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            send(result=getattr(commands, request["command"])(**request["arguments"]))
        except Exception:
            send(error=traceback.format_exc())


if __name__ == "__main__":
    serve(*sys.argv[1:])
