"""Tells a watcher when a backward pass that gave its parameters gradients has ended."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from roundel._native import PassDetector
from roundel.torch.uncompiled import uncompiled

Watcher = TypeVar("Watcher")

_current_pass = torch._C._current_graph_task_id
_call_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback


class BackwardPasses(Generic[Watcher]):
    """Calls `on_end` once for each pass, with the positions of the parameters of each watcher."""

    def __init__(self, on_end: Callable[[dict[Watcher, set[int]]], None]) -> None:
        self._on_end = on_end
        self._reached: weakref.WeakKeyDictionary[Watcher, set[int]] = weakref.WeakKeyDictionary()
        self._detector = PassDetector(_current_pass, partial(_call_at_end_of_pass, self._end))

    def watch(self, watcher: Watcher, parameters: list[Tensor]) -> Callable[[], object]:
        """Lasts until the result is called or `watcher` is collected."""
        reached = self._reached[watcher] = set()
        handles = []
        for position, parameter in enumerate(parameters):
            if parameter.is_floating_point() and parameter.is_leaf:
                # A frozen parameter takes no hook, but keeps one for when it is thawed.
                trainable = parameter.requires_grad
                parameter.requires_grad_(True)
                hook = self._detector.hook(reached, position)
                handles.append(parameter.register_post_accumulate_grad_hook(hook))
                parameter.requires_grad_(trainable)
        return weakref.finalize(watcher, _remove, handles)

    @uncompiled
    def _end(self) -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:
            self._await_enclosing_pass(enclosing)
            return
        ended = {
            watcher: set(positions) for watcher, positions in self._reached.items() if positions
        }
        for watcher in ended:
            self._reached[watcher].clear()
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


def _remove(handles: list[torch.utils.hooks.RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
