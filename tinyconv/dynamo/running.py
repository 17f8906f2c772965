"""Compiles a graph as a function of torch's tensors, whose axes may lie in memory in any order.

A tensor has its axes in torch's order, and strides that tell its layout. A program takes arrays
whose axes are in the order of storage. `Runner` permutes the one into the other, without a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast
from weakref import WeakValueDictionary

import torch

from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.signature import Port
from tinyconv.ir.arrays import to_tensor
from tinyconv.ir.index import row_major
from tinyconv.ir.types import TensorType
from tinyconv.program.compiling import compile
from tinyconv.runtime.cpu.backend import CpuBackend
from tinyconv.runtime.cpu.executable import Workspaces
from tinyconv.runtime.memory import OutputAllocator
from tinyconv.torch_internals import has_saved_tensors_hooks

# It returns an uninitialised tensor, for a program to write one result into.
Allocator = Callable[[], torch.Tensor]
# Programs run one after another, so they share their working memory for as long as any lives.
WORKSPACES = WeakValueDictionary[str, Workspaces]()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context in which the device, if it is a GPU, is the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _allocator_for_port(port: Port, device: torch.device) -> Allocator:
    """Returns an allocator of tensors with torch's order of axes and the port's layout."""
    stored_axes = [port.order.index(axis) for axis in range(len(port.shape))]
    stored_strides = row_major(port.shape)
    shape = [port.shape[axis] for axis in stored_axes]
    strides = [stored_strides[axis] for axis in stored_axes]
    dtype = getattr(torch, port.dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def recycling_allocator(type_: TensorType) -> Allocator:
    """Returns an allocator for the CPU that reuses its last tensor's memory once that is dead.

    It is for large values that are saved in every training step, since fresh pages are slow.
    """
    stored = type_.physical("saved")
    recycled = OutputAllocator(stored.dtype)

    def allocate() -> torch.Tensor:
        # Hooks on saved tensors, such as checkpointing's, are there to get that memory back.
        pool = OutputAllocator(stored.dtype) if has_saved_tensors_hooks() else recycled
        array = type_.layout.load(pool(stored.shape), type_.shape)
        return cast(torch.Tensor, to_tensor(array))

    return allocate


class Runner:
    """Compiles a graph of static sizes for a device, and runs it on tensors.

    `allocators` give the tensors for the first results. Any further result gets a new tensor in its
    port's layout. `options` go to `tc.compile`.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        allocators: Sequence[Allocator] = (),
        **options: Any,
    ) -> None:
        with on_device(device):
            threads = torch.get_num_threads()
            self._program = compile(graph, target=device.type, threads=threads, **options)
        backend = self._program.backend
        if isinstance(backend, CpuBackend):
            backend.borrow_from(WORKSPACES.setdefault("cpu", Workspaces()))
        further = [_allocator_for_port(port, device) for port in graph.outputs[len(allocators) :]]
        self._allocators = [*allocators, *further]
        # None spares a `permute`. Each of torch's ops costs tens of microseconds once a network has
        # emptied the caches.
        self._orders = [
            None if port.order == tuple(sorted(port.order)) else port.order
            for port in (*graph.inputs, *graph.outputs)
        ]

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        results = [allocate() for allocate in self._allocators]
        pairs = zip((*inputs, *results), self._orders, strict=True)
        stored = [x.permute(order) if order else x for x, order in pairs]
        self._program.run_into(stored[: len(inputs)], stored[len(inputs) :])
        return results
