"""Starts Python programs with a framework already imported, which saves each several seconds.

A *template* is a Python that has imported a framework, and nothing of Roundel's. In place of
`python`, a test or a launcher starts fork_client.py, and a template forks a process that takes on
the client's arguments, variables, descriptors, namespaces, CPUs and limits. The client passes
signals on to that process and ends as it does, and the kernel kills it if the client dies.

Such a process is no child of its launcher, has one OpenMP thread and QUICK_XLA, and does not buffer
its output. Tests of those things, and of what is imported when, use `sys.executable`.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import marshal
import os
import resource
import runpy
import select
import shlex
import signal
import site
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path

#: What each kind of template imports. Keras brings its back end.
KINDS = {
    "numpy": ["ml_dtypes"],
    "torch": ["torch", "torch._dynamo"],
    "jax": ["jax", "optax"],
    "tensorflow": ["tensorflow", "keras"],
    "keras": ["keras"],
}
#: The variables that choose a template, since an import reads them, with their defaults.
READ_AT_IMPORT = {
    "KERAS_BACKEND": "tensorflow",
    "TF_USE_LEGACY_KERAS": "0",
    "JAX_NUM_CPU_DEVICES": "1",
}
SET_AT_IMPORT = {"OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "2", "JAX_PLATFORMS": "cpu"}
#: JAX compiles a small model in a third of the time, with the same graph and the same schedule.
QUICK_XLA = {"XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"}
#: Each holds up to 500 MB.
MOST_TEMPLATES = 20
HERE = Path(__file__).parent


@contextlib.contextmanager
def running():
    """Gives a folder that holds a `python` for each of the KINDS, under that name."""
    with tempfile.TemporaryDirectory(prefix="roundel-") as folder, _socket() as listener:
        listener.bind(f"{folder}/socket")
        listener.listen(128)
        for kind in KINDS:
            client = [sys.executable, "-IS", str(HERE / "fork_client.py"), f"{folder}/socket", kind]
            Path(folder, kind).write_text(f'#!/bin/sh\nexec {shlex.join(client)} "$@"\n')
            Path(folder, kind).chmod(0o700)
        with _start("dispatch", listener, stdin=subprocess.PIPE):
            yield folder


def _socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _start(role, channel, *arguments, **options):
    command = [sys.executable, "-u", __file__, role, str(channel.fileno()), *arguments]
    return subprocess.Popen(command, pass_fds=[channel.fileno()], start_new_session=True, **options)


def _template_for(request):
    variables = {name: request["variables"].get(name, or_) for name, or_ in READ_AT_IMPORT.items()}
    modules = KINDS[request["kind"]]
    if "keras" in modules:
        backend = variables["KERAS_BACKEND"] if request["kind"] == "keras" else "tensorflow"
        is_legacy = variables["TF_USE_LEGACY_KERAS"] == "1"
        modules = dict.fromkeys([*KINDS[backend], "keras", *["tf_keras"] * is_legacy])
    # Neighbours differ in their hashes and addresses, so a test still catches an order that
    # depends on either.
    return tuple(modules), tuple(variables.items()), request["rank"] % 2


@functools.cache
def _quick_xla():
    """XLA aborts on a flag that it does not know, and its flags come and go."""
    probe = [sys.executable, "-c", "import jax; jax.devices('cpu'); print('known')"]
    answer = subprocess.run(probe, env=os.environ | QUICK_XLA, capture_output=True, timeout=120)
    return QUICK_XLA if b"known" in answer.stdout else {}


def dispatch(listener):
    """Hands each client to its template, until standard input closes."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    channels = {}  # The least recently used is first. A template ends when its channel closes.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if not (request := client.recv(1 << 20, socket.MSG_PEEK)):
                continue
            modules, variables, _ = key = _template_for(marshal.loads(request))
            if (channel := channels.pop(key, None)) is None:
                channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    env = os.environ | SET_AT_IMPORT | dict(variables) | {"PYTHONPATH": ""}
                    env |= _quick_xla() if "jax" in modules else {}
                    _start("template", theirs, *modules, env=env, stdin=subprocess.DEVNULL)
            with contextlib.suppress(BrokenPipeError):  # The client reports it.
                socket.send_fds(channel, [b"."], [client.fileno()])
                channels[key] = channel
        if len(channels) > MOST_TEMPLATES:
            channels.pop(next(iter(channels))).close()


@contextlib.contextmanager
def _without_stderr():
    """TensorFlow greets there from C++, whatever its log level."""
    stderr = os.dup(2)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def template(channel, modules):
    """Returns a client's request in each process that is to run one, and never in the template."""
    del sys.path[0]
    gc.disable()
    before = {name: value for name, value in os.environ.items() if name not in QUICK_XLA}
    with _without_stderr():
        for name in ("cloudpickle", "pytest", *modules):
            importlib.import_module(name)
    set_by_imports = dict(os.environ.items() - before.items())
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while clients := socket.recv_fds(channel, 1, 1)[1]:
        with socket.socket(fileno=clients[0]) as client:
            if os.fork() == 0:
                channel.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                request = _fork_program(client)
                request["variables"] = set_by_imports | request["variables"]
                break
    else:
        os._exit(0)
    return request


def _fork_program(client):
    """Returns in the program's process. This one tells the client its id, and then its status."""
    message, (closes_with_client, *received), *_ = socket.recv_fds(client, 1 << 20, 250)
    request = marshal.loads(message) | {"received": received}
    if (program := os.fork()) == 0:
        os.setpgid(0, 0)
        os.close(closes_with_client)
        return request
    try:
        with contextlib.suppress(PermissionError):  # It has done so itself, and run exec.
            os.setpgid(program, program)
        for descriptor in received:
            os.close(descriptor)
        # The program is killed before the client's parent can learn of the client's death.
        fcntl.fcntl(closes_with_client, fcntl.F_SETOWN, -program)
        fcntl.fcntl(closes_with_client, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(closes_with_client, fcntl.F_SETFL, os.O_ASYNC)
        client.send(b"%d" % program)
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    except OSError:
        os.killpg(program, signal.SIGKILL)
    finally:
        os._exit(0)


def _take_the_clients_place(request):
    for name in "net", "uts", "ipc", "mnt":
        theirs = Path(f"/proc/{request['pid']}/ns/{name}")
        if theirs.readlink() != Path(f"/proc/self/ns/{name}").readlink():
            with theirs.open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot join {theirs}"
    above = max(request["descriptors"]) + 1
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, above) for each in request["received"]]
    for descriptor in request["received"]:
        os.close(descriptor)
    for descriptor, number in zip(moved, request["descriptors"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["folder"])
    os.sched_setaffinity(0, request["cpus"])
    os.umask(request["umask"])
    for limit, values in request["limits"].items():
        resource.setrlimit(limit, values)
    os.environ.clear()
    os.environ.update(request["variables"])
    tempfile.tempdir = None
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()


def _reseed():
    """Ranks must not agree by chance on what they draw. Python reseeds its own generator."""
    if generator := sys.modules.get("numpy.random"):
        generator.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _run(arguments):
    """As `python` would, for the flags that tests use."""
    first, *rest = arguments
    is_safe = first == "-P"
    while first in ("-P", "-u"):
        first, *rest = rest
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if not is_safe:
        sys.path.insert(
            0, str(Path.cwd() if first in ("-c", "-m") else Path(first).resolve().parent)
        )
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv = [first, *rest]
        main.__file__ = str(Path(first).absolute())
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    role, descriptor, *modules = sys.argv[1:]
    if role == "dispatch":
        dispatch(socket.socket(fileno=int(descriptor)))
    else:
        request = template(socket.socket(fileno=int(descriptor)), modules)
        sys.executable = request["executable"]
        _take_the_clients_place(request)
        _reseed()
        _run(request["arguments"])
