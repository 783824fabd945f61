"""Tells a watcher when a backward pass that gave its parameters gradients has ended."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

Watcher = TypeVar("Watcher")

_current_pass = torch._C._current_graph_task_id
_call_at_end_of_pass = torch.autograd.Variable._execution_engine.queue_callback


class BackwardPasses(Generic[Watcher]):
    """Calls `on_end` once for each pass, with the indices of the parameters of each watcher."""

    def __init__(self, on_end: Callable[[dict[Watcher, set[int]]], None]) -> None:
        self._on_end = on_end
        self._reached: weakref.WeakKeyDictionary[Watcher, set[int]] = weakref.WeakKeyDictionary()
        # A pass that raises never ends, so a flag would stay set where this number goes stale.
        self._awaited_pass = -1

    def watch(self, watcher: Watcher, parameters: list[Tensor]) -> Callable[[], object]:
        """Lasts until the result is called or `watcher` is collected."""
        reached = self._reached[watcher] = set()

        def hook_for(index: int) -> Callable[[Tensor], None]:
            def hook(_: Tensor) -> None:
                reached.add(index)
                if _current_pass() != self._awaited_pass:
                    self._await_end()

            return hook

        handles = []
        for index, parameter in enumerate(parameters):
            if parameter.is_floating_point() and parameter.is_leaf:
                # A frozen parameter takes no hook, but keeps one for when it is thawed.
                trainable = parameter.requires_grad
                parameter.requires_grad_(True)
                handles.append(parameter.register_post_accumulate_grad_hook(hook_for(index)))
                parameter.requires_grad_(trainable)
        return weakref.finalize(watcher, _remove, handles)

    def _await_end(self) -> None:
        self._awaited_pass = _current_pass()
        _call_at_end_of_pass(self._end)

    def _end(self) -> None:
        enclosing = torch._C._current_autograd_node()
        if enclosing is not None:
            self._await_enclosing_pass(enclosing)
            return
        ended = {watcher: set(indices) for watcher, indices in self._reached.items() if indices}
        for watcher in ended:
            self._reached[watcher].clear()
        if ended:
            self._on_end(ended)

    def _await_enclosing_pass(self, node: torch.autograd.graph.Node) -> None:
        """Reentrant checkpointing runs a pass inside a node of another, which is the one to count.

        A callback can only be given to the current pass, so the node's successors ask for it.
        """

        def resume(_: object) -> None:
            _remove(handles)
            self._await_end()

        handles = [each.register_prehook(resume) for each, _ in node.next_functions if each]


def _remove(handles: list[torch.utils.hooks.RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()
