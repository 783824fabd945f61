"""How the scripts report to their test, and come to harm."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import roundel

RESTART = int(os.environ.get("ROUNDEL_RESTART_COUNT", "0"))


def tell(kind, **details):
    place = {"rank": roundel.rank(), "size": roundel.size(), "host": socket.gethostname()}
    event = {"kind": kind, "restart": RESTART, "pid": os.getpid(), **place, **details}
    sys.stdout.write(f"event {json.dumps(event)}\n")
    sys.stdout.flush()


def die_after_commit(number):
    """Ends the last rank as soon as that commit is in ./state."""
    if roundel.rank() == roundel.size() - 1:
        while not list(Path("state").glob(f"state0.*.commit{number}")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
