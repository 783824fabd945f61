"""Acts as `python`, and has the fork server run the program. See fork_server.py.

Usage: fork_client.py SOCKET KIND PYTHON'S ARGUMENTS...
"""

import contextlib
import marshal
import os
import resource
import signal
import socket
import sys
from pathlib import Path

FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1)
LIMITS = (resource.RLIMIT_AS, resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)
RANK_VARIABLES = ("ROUNDEL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def open_descriptors():
    listed = list(Path("/proc/self/fd").iterdir())
    return [int(each.name) for each in listed if each.exists()]  # Not the listing's own.


def main(address, kind, *arguments):
    inherited = open_descriptors()
    rank = next((int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ), 0)
    request = {
        "kind": kind,
        "executable": address.removesuffix("socket") + kind,
        "rank": rank,
        "pid": os.getpid(),
        "arguments": arguments,
        "variables": dict(os.environ),
        "folder": str(Path.cwd()),
        "cpus": os.sched_getaffinity(0),
        "umask": os.umask(0),
        "limits": {each: resource.getrlimit(each) for each in LIMITS},
        "descriptors": inherited,
    }
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    closes_with_us, _ = os.pipe()
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(address)
    socket.send_fds(server, [marshal.dumps(request)], [closes_with_us, *inherited])

    def receive():
        return int(server.recv(32) or sys.exit("the fork server has failed; see its stderr"))

    def forward(number, frame):
        with contextlib.suppress(ProcessLookupError):
            os.kill(program, number)

    program = receive()
    for number in FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    status = receive()
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
