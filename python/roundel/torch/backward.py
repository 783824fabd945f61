"""Tells a watcher which of its parameters a backward pass gives gradients, and when it ends."""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from roundel._native import Arrivals, PassDetector
from roundel.torch.streams import GradientStreams, any_on_gpu
from roundel.torch.uncompiled import uncompiled

Watcher = TypeVar("Watcher")


class Watch:
    """The hooks on one list of parameters. They last until `end`, or until this is collected."""

    def __init__(
        self, parameters: list[Tensor], arrivals: Arrivals, handles: list[RemovableHandle]
    ) -> None:
        self.arrivals = arrivals
        self.streams = GradientStreams()
        self._parameters = parameters
        self._handles = handles
        self._with_streams: set[int] = set()
        self._early_handles: list[RemovableHandle] = []
        self.end = weakref.finalize(self, _remove, handles, self._early_handles)
        self.follow_devices()

    def call_before_accumulation(self, method: Callable[[], None]) -> None:
        """Has it called before a pass adds to any of the gradients, until further notice."""
        if self._early_handles:
            return
        reference = weakref.WeakMethod(method)

        @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
        @uncompiled
        def hook(_: Tensor) -> None:
            if alive := reference():
                alive()

        for parameter in self._parameters:
            self._early_handles += _hook(parameter, hook, Tensor.register_hook)

    def end_before_accumulation(self) -> None:
        _remove(self._early_handles)

    def has_other_hooks(self, parameter: Tensor) -> bool:
        """Whether the script can have had its gradient in hand as it was accumulated."""
        hooks = parameter._post_accumulate_grad_hooks or ()
        return len(hooks) > 1 + (id(parameter) in self._with_streams)

    def follow_devices(self) -> None:
        """Has the streams noted for parameters that have moved to a GPU."""
        for position, parameter in enumerate(self._parameters):
            if id(parameter) not in self._with_streams and any_on_gpu([parameter]):
                self._with_streams.add(id(parameter))
                self._handles[:0] = _hook(parameter, self.streams.hook(position))
        self.follow_other_hooks()

    def follow_other_hooks(self) -> None:
        """Lets those that were added since, and may change a gradient, run first."""
        for handle in self._handles:
            hooks = handle.hooks_dict_ref()
            if hooks and len(hooks) > 1 and handle.id in hooks:
                hooks[handle.id] = hooks.pop(handle.id)


class BackwardPasses(Generic[Watcher]):
    """Calls `on_end` once for each pass, with the positions of each watcher's parameters in the
    order in which the pass reached them."""

    def __init__(
        self,
        on_full: Callable[[Watcher, int], None],
        on_end: Callable[[dict[Watcher, list[int]]], None],
    ) -> None:
        self._on_full = on_full
        self._on_end = on_end
        self._arrivals: weakref.WeakKeyDictionary[Watcher, Arrivals] = weakref.WeakKeyDictionary()

    @cached_property
    def _detector(self) -> PassDetector:
        call_at_end = torch.autograd.Variable._execution_engine.queue_callback
        return PassDetector(torch._C._current_graph_task_id, partial(call_at_end, self._end))

    def watch(self, watcher: Watcher, parameters: list[Tensor]) -> Watch:
        """The hooks do not keep `watcher` alive."""
        reference = weakref.ref(watcher)

        @uncompiled
        def on_full(bucket: int) -> None:
            if (alive := reference()) is not None:
                self._on_full(alive, bucket)

        arrivals = self._arrivals[watcher] = Arrivals(len(parameters), on_full)
        handles = []
        for position, parameter in enumerate(parameters):
            handles += _hook(parameter, self._detector.hook(arrivals, position))
        return Watch(parameters, arrivals, handles)

    @uncompiled
    def _end(self) -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:
            self._await_enclosing_pass(enclosing)
            return
        ended = {
            watcher: order for watcher, each in self._arrivals.items() if (order := each.take())
        }
        if ended:
            self._on_end(ended)

    def _await_enclosing_pass(self, node: torch.autograd.graph.Node) -> None:
        """Reentrant checkpointing runs a pass inside a node of another, which is the one to count.

        A callback can only be given to the current pass, so the node's successors ask for it.
        """

        @uncompiled
        def resume(_: object) -> None:
            _remove(handles)
            self._detector.notice()

        handles = [each.register_prehook(resume) for each, _ in node.next_functions if each]


def _hook(
    parameter: Tensor,
    hook: Callable[[Tensor], None],
    register: Callable[..., RemovableHandle] = Tensor.register_post_accumulate_grad_hook,
) -> list[RemovableHandle]:
    """Does nothing if the parameter cannot have a gradient."""
    if not (parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())):
        return []
    # A frozen parameter takes no hook, but keeps one for when it is thawed.
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle = register(parameter, hook)
    parameter.requires_grad_(trainable)
    return [handle]


def _remove(*lists: list[RemovableHandle]) -> None:
    for handles in lists:
        while handles:
            handles.pop().remove()
