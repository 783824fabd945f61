"""A PyTorch device that is not the host, made in Python with the PrivateUse1 back end.

Its tensors wrap CPU tensors, and have addresses that the host cannot read. With the double of the
CUDA driver it has streams as well, and Roundel is told to take it for CUDA.
"""

import collections
import contextlib
import ctypes
import os
import threading
import weakref

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _DummyBackendModule as BackendModule
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from roundel.torch import staging

NAME = "fake"
_GPU_ADDRESS_BIT = 1 << 54
aten = torch.ops.aten
double = None
#: By PyTorch, and not by Roundel.
downloaded_bytes = 0


class _Streams(threading.local, collections.UserList):
    """Each thread's stack of current streams, above the default one."""

    default = ()

    def __init__(self):
        self.data = list(self.default)


_current = _Streams()


class Stream:
    """One of the double's."""

    def __init__(self, device, priority=0):
        self.device = device
        handle = ctypes.c_void_p()
        with self.context():
            double.cuStreamCreateWithPriority(ctypes.byref(handle), 1, priority)
        self.cuda_stream = handle.value

    @contextlib.contextmanager
    def context(self):
        context = ctypes.c_void_p()
        double.cuDevicePrimaryCtxRetain(ctypes.byref(context), self.device.index)
        double.cuCtxPushCurrent_v2(context)
        yield
        double.cuCtxPopCurrent_v2(ctypes.byref(context))

    def synchronize(self):
        with self.context():
            double.cuStreamSynchronize(ctypes.c_void_p(self.cuda_stream))

    def freeze(self, frozen):
        double.gpu_double_freeze(ctypes.c_void_p(self.cuda_stream), frozen)

    def record_event(self):
        event = ctypes.c_void_p()
        with self.context():
            double.cuEventCreate(ctypes.byref(event), 2)
            double.cuEventRecord(event, ctypes.c_void_p(self.cuda_stream))
        return event

    def wait_event(self, event):
        with self.context():
            double.cuStreamWaitEvent(ctypes.c_void_p(self.cuda_stream), event, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def queue(self, function, memory, *arguments):
        """Calls one of the driver's functions that write `memory.nbytes` to the device."""
        with self.context():
            function(
                _address(memory),
                *arguments,
                ctypes.c_size_t(memory.nbytes),
                ctypes.c_void_p(self.cuda_stream),
            )

    def write_late(self, memory, values):
        """Leaves poison in `memory` until the stream, after a pause, writes the values."""
        source = torch.empty_like(memory).copy_(values)
        memory.fill_(77)
        double.gpu_double_pause(ctypes.c_void_p(self.cuda_stream), 5)
        self.queue(double.cuMemcpyHtoDAsync_v2, memory, ctypes.c_void_p(source.data_ptr()))


def _address(memory):
    return ctypes.c_void_p(memory.data_ptr() | _GPU_ADDRESS_BIT)


class Module(BackendModule):
    """What `torch.cuda` is to CUDA."""

    Stream = Stream

    def device(self, device):
        return contextlib.nullcontext()

    def current_stream(self, device=None):
        return _current[-1]

    @contextlib.contextmanager
    def stream(self, stream):
        _current.append(stream)
        try:
            yield
        finally:
            _current.pop()


_every_allocation = []
_blocks = weakref.WeakValueDictionary()


class Block:
    """Memory that PyTorch's caching allocator would hand out again once its tensors are gone.

    That may happen as soon as the stream that allocated it, and those that `record_stream` has
    named, have run what they hold by then. Here it is poisoned at that point, and never reused.
    """

    def __init__(self, storage):
        self.streams = {_current[-1]}
        weakref.finalize(self, Block._poison, storage, self.streams).atexit = False

    @staticmethod
    def of(memory):
        storage = memory.untyped_storage()
        if not _current or storage.nbytes() == 0:
            return None
        block = _blocks.get(storage.data_ptr())
        if block is None:
            block = _blocks[storage.data_ptr()] = Block(storage)
        return block

    @staticmethod
    def _poison(storage, streams):
        reuser = Stream(torch.device(NAME, 0))
        for stream in streams:
            reuser.wait_stream(stream)
        with reuser.context():
            handle = ctypes.c_void_p(reuser.cuda_stream)
            double.cuMemsetD8Async(_address(storage), 77, ctypes.c_size_t(storage.nbytes()), handle)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory, device):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            memory.shape,
            strides=memory.stride(),
            storage_offset=memory.storage_offset(),
            dtype=memory.dtype,
            device=device,
        )
        tensor.memory = memory
        tensor.block = Block.of(memory)
        _every_allocation.append(memory)
        return tensor

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.memory, self.block = other.memory, other.block

    def data_ptr(self):
        return self.memory.data_ptr() | _GPU_ADDRESS_BIT if self.memory.numel() > 0 else 0

    def record_stream(self, stream):
        if self.block:
            self.block.streams.add(stream)

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"DeviceTensor({self.memory}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, dict(kwargs or {}))


def _count_download(op, args, device, results):
    global downloaded_bytes
    if op is aten._local_scalar_dense.default:
        downloaded_bytes += args[0].element_size()
    elif op is aten.copy_.default and not isinstance(args[0], DeviceTensor):
        downloaded_bytes += args[0].nbytes
    elif op is aten._to_copy.default and device.type != NAME:
        downloaded_bytes += results.nbytes


def _run(op, args, kwargs):
    """Runs a kernel on the host, at its place in the current stream."""
    devices = [] if kwargs.get("device") is None else [kwargs["device"]]
    if devices:
        kwargs["device"] = torch.device("cpu")

    def unwrap(value):
        if not isinstance(value, DeviceTensor):
            return value
        devices.append(value.device)
        return value.memory

    on_host, host_kwargs = tree_map(unwrap, (args, kwargs))
    if _current and not op.is_view and "empty" not in op.name():
        _current[-1].synchronize()
    results = op(*on_host, **host_kwargs)
    _count_download(op, args, devices[0], results)
    if op._schema.is_mutable and isinstance(results, torch.Tensor):
        return kwargs.get("out", args[0])
    if devices[0].type != NAME:
        return results
    results = tree_map(
        lambda each: DeviceTensor(each, devices[0]) if isinstance(each, torch.Tensor) else each,
        results,
    )
    return return_and_correct_aliasing(op, args, kwargs, results) if op.is_view else results


def send(tensor, device):
    """Like `tensor.to(device, non_blocking=True)`: it has its values only in stream order."""
    if not _current or tensor.numel() == 0:
        return tensor.to(device)
    sent = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    _current[-1].write_late(sent.memory, tensor)
    return sent


def copy_late(tensor):
    """Like `tensor.clone()` on a busy stream: it reads the tensor only in stream order."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel() > 0:
        double.gpu_double_pause(ctypes.c_void_p(_current[-1].cuda_stream), 5)
        _current[-1].queue(double.cuMemcpyDtoDAsync_v2, copy.memory, _address(tensor.memory))
    return copy


def _copy_from(source, destination, non_blocking=False):
    destination.memory.copy_(source)
    return destination


def install(as_cuda):
    """Returns the device."""
    global double, _library
    if not hasattr(torch, NAME):
        _setup_privateuseone_for_python_backend(NAME, Module())
        _library = torch.library.Library("aten", "IMPL")
        for op in (aten.empty.memory_format, aten.empty_strided.default):
            _library.impl(op, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")
        _library.impl("_copy_from", _copy_from, "PrivateUse1")
    device = torch.device(NAME, 0)
    if as_cuda and double is None:
        double = ctypes.CDLL(os.environ["ROUNDEL_CUDA_LIBRARY"])
        staging._CUDA = NAME
        _Streams.default = (Stream(device),)
        _current.extend(_Streams.default)
    return device
