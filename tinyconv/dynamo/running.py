"""Compiles a graph as a function of torch's tensors, whose axes may lie in memory in any order.

A tensor has its axes in torch's order, and strides that tell its layout. A program takes arrays
whose axes are in the order of storage. `LoadedRunner` passes the one as the other, and copies only
a tensor that lies otherwise.

If the graph has dynamic sizes, its first input is the *size carrier*: an empty tensor of the shape
(s0, s1, ..., 0). So a program knows every size, whichever values it reads.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce
from typing import Any, cast
from weakref import WeakValueDictionary

import torch

from tinyconv.compiler.options import Options
from tinyconv.compiler.repacking import Repackable
from tinyconv.dynamo.formulas import Allocator
from tinyconv.errors import InputError
from tinyconv.frontends.builder.graph import Graph
from tinyconv.frontends.signature import Port
from tinyconv.ir.arrays import to_array, to_tensor
from tinyconv.ir.binding import sizes_in
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.index import row_major
from tinyconv.ir.sizes import evaluator
from tinyconv.ir.types import Shape
from tinyconv.runtime.backend import Backend
from tinyconv.runtime.cpu.backend import CpuBackend
from tinyconv.runtime.cpu.executable import Executable, Workspaces
from tinyconv.runtime.cpu.shape_function import REMEMBERED_SIZES, CallSizes
from tinyconv.runtime.memory import (
    WORTH_HUGE_PAGES,
    WORTH_RECYCLING,
    OutputAllocator,
    address_of,
    aligned_bytes,
    use_huge_pages,
)
from tinyconv.torch_internals import has_saved_tensors_hooks, is_zero_tensor, watch_metadata

# Programs run one after another, so they share their working memory for as long as any lives.
WORKSPACES = WeakValueDictionary[str, Workspaces]()
_NOTHING = aligned_bytes(64)  # stands for an empty tensor's memory, whose address is null


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context in which the device, if it is a GPU, is the current one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _logical_axes(port: Port) -> list[int]:
    """Returns the stored axis for each of torch's."""
    return [port.order.index(axis) for axis in range(len(port.order))]


def _is_plain_memory(stored: torch.Tensor, port: Port) -> bool:
    """Tells whether a tensor's bytes are its values, in order and of the port's dtype."""
    if not (stored.is_cpu and stored.is_contiguous()) or stored.is_neg():
        return False
    # A tensor that autograd knows to be all zeros has no memory.
    return stored.dtype == getattr(torch, port.dtype) and not is_zero_tensor(stored)


def _allocator(port: Port, stored_shape: Shape, device: torch.device) -> Allocator:
    """Returns an allocator of tensors with torch's order of axes and the port's layout."""
    stored_strides, axes = row_major(stored_shape), _logical_axes(port)
    shape, strides = [stored_shape[a] for a in axes], [stored_strides[a] for a in axes]
    dtype = getattr(torch, port.dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def _recycling_allocator(port: Port, stored_shape: Shape, recycled: OutputAllocator) -> Allocator:
    """Returns an allocator for the CPU that reuses its last tensor's memory once that is dead.

    It is for large values that are saved in every training step, since fresh pages are slow.
    """
    if math.prod(stored_shape) * ITEM_SIZE[port.dtype] < WORTH_RECYCLING:
        return _allocator(port, stored_shape, torch.device("cpu"))
    axes = _logical_axes(port)

    def allocate() -> torch.Tensor:
        # Hooks on saved tensors, such as checkpointing's, are there to get that memory back.
        pool = OutputAllocator(port.dtype) if has_saved_tensors_hooks() else recycled
        return cast(torch.Tensor, to_tensor(pool(stored_shape).transpose(axes)))

    return allocate


class Runner:
    """Compiles a graph for a device when it is first loaded. It pickles with its code.

    The inputs named in `weights` get their values in `load`, and the others in each call. If it
    `recycles`, the results for which a call brings no allocator reuse their memory.
    """

    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        options: Options,
        weights: Sequence[str] = (),
        recycles: bool = False,
    ) -> None:
        self.device, self.recycles = device, recycles and device.type == "cpu"
        self.inputs = [port for port in graph.inputs if port.name not in weights]
        self.outputs = graph.outputs
        self.is_dynamic = bool(graph.typical)
        self._code = Repackable(graph, weights, replace(options, target=device.type))

    def load(self, weights: Sequence[torch.Tensor]) -> LoadedRunner:
        """Returns the program with these weights packed into it."""
        if not weights:
            return self.loaded
        return self._load(weights)

    def compiling(self) -> AbstractContextManager[None]:
        """Returns a context during which another process may compile a graph with no weights."""
        return self._code.compiling()

    @cached_property
    def loaded(self) -> LoadedRunner:
        """The program of a graph that has no weights."""
        return self._load(())

    def _load(self, weights: Sequence[torch.Tensor]) -> LoadedRunner:
        with on_device(self.device):
            backend = self._code.load([to_array(x.detach().cpu()) for x in weights])
        if isinstance(backend, CpuBackend):
            backend.borrow_from(WORKSPACES.setdefault("cpu", Workspaces()))
            backend.borrow_team()
        return LoadedRunner(self, backend)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loaded"}


@dataclass
class _Shapes:
    """Holds what follows from the dynamic sizes of one call. Shapes are as stored."""

    inputs: list[Shape]
    outputs: list[Shape]
    allocators: list[Allocator]  # for results in their ports' layouts
    empty: list[int]  # the places of the empty ones among the inputs and the outputs
    large: list[int]  # and those of the outputs that are worth huge pages
    sizes: CallSizes | None  # on the CPU
    # A test for inputs like those of the last call, and the places of those that needed a copy.
    last_inputs: tuple[Callable[..., bool], list[int]] | None = None


class _ShapeRules:
    """Works out a program's `_Shapes`. It is apart from the runner so as to hold it in no cycle."""

    def __init__(self, runner: Runner, backend: Backend) -> None:
        self.inputs, self.outputs, self.device = runner.inputs, runner.outputs, runner.device
        self.backend = backend
        self.pools = [OutputAllocator(y.dtype) for y in runner.outputs] if runner.recycles else None

    def __call__(self, carrier_shape: Shape) -> _Shapes:
        carrier = [port.sizes for port in self.inputs[:1]]
        value_of = evaluator(sizes_in(carrier, [carrier_shape] * len(carrier)))
        inputs = [tuple(map(value_of, port.sizes)) for port in self.inputs]
        outputs = [tuple(shape) for shape in self.backend.output_shapes(*inputs)]
        if self.pools:
            allocators = list(map(_recycling_allocator, self.outputs, outputs, self.pools))
        else:
            allocate = partial(_allocator, device=self.device)
            allocators = list(map(allocate, self.outputs, outputs))
        empty = [place for place, shape in enumerate((*inputs, *outputs)) if 0 in shape]
        sizes = self.backend.admit(*inputs) if isinstance(self.backend, CpuBackend) else None
        lengths = (
            math.prod(shape) * ITEM_SIZE[y.dtype]
            for shape, y in zip(outputs, self.outputs, strict=True)
        )
        large = [place for place, n in enumerate(lengths, len(inputs)) if n >= WORTH_HUGE_PAGES]
        return _Shapes(inputs, outputs, allocators, empty, large, sizes)


class LoadedRunner:
    """Runs a program on tensors."""

    def __init__(self, runner: Runner, backend: Backend) -> None:
        self.inputs, self.outputs, self.is_dynamic = (
            runner.inputs,
            runner.outputs,
            runner.is_dynamic,
        )
        self.backend = backend
        self._executable = backend.executable if isinstance(backend, CpuBackend) else None
        self._shapes = lru_cache(REMEMBERED_SIZES)(_ShapeRules(runner, backend))
        # None spares a `permute`. Each of torch's ops costs tens of microseconds once a network has
        # emptied the caches.
        self._orders = [
            None if port.order == tuple(sorted(port.order)) else port.order
            for port in (*self.inputs, *self.outputs)
        ]

    def admit(self, carrier_shape: Shape, results: Sequence[tuple[Shape, Shape]] = ()) -> None:
        """Raises InputError unless the program takes these sizes, and can then fill such results.

        `results` has the shape and the strides of each tensor that a call will bring.
        """
        shapes = self._shapes(carrier_shape).outputs
        for (shape, strides), port, stored in zip(results, self.outputs, shapes, strict=False):
            dense = zip(port.order, stored, row_major(stored), strict=True)
            is_dense = all(strides[axis] == stride for axis, size, stride in dense if size > 1)
            if tuple(shape[axis] for axis in port.order) != stored or not (is_dense or 0 in stored):
                raise InputError(f"torch has another shape or layout for {port.name!r}")

    def work(self, carrier_shape: Shape) -> float:
        """Estimates a call's time on the CPU at these sizes, as `work_of` does at the hints."""
        sizes = self._shapes(carrier_shape).sizes
        return self._executable.work(sizes) if self._executable and sizes else 0

    @property
    def packed_bytes(self) -> int:
        """The size of its weights on the CPU."""
        return self._executable.weights.nbytes if self._executable else 0

    def __call__(
        self, inputs: Sequence[torch.Tensor], allocators: Sequence[Allocator] = ()
    ) -> list[torch.Tensor]:
        """Returns the results. `allocators`, which `admit` has checked, give the first of them."""
        shapes = self._shapes(inputs[0].shape if self.is_dynamic else ())
        results = list(map(operator.call, (*allocators, *shapes.allocators[len(allocators) :])))
        if self._executable and shapes.sizes:
            self._run_on_cpu(self._executable, shapes, self._dense(inputs, shapes) + results)
        else:
            stored = self._stored([*inputs, *results], shapes)
            self.backend.run(stored[: len(inputs)], stored[len(inputs) :])
        return results

    def _stored(self, arguments: Sequence[torch.Tensor], shapes: _Shapes) -> list[Any]:
        """Returns the inputs, and any results, with their axes as stored. It checks the shapes."""
        pairs = zip(arguments, self._orders, strict=False)
        stored = [x.permute(order) if order else x for x, order in pairs]
        if (given := [x.shape for x in stored[: len(self.inputs)]]) != shapes.inputs:
            raise InputError(f"the shapes are {given}, and must be {shapes.inputs}")
        return stored

    # A training step has over a thousand arguments, so on the CPU every loop over them runs in C.

    def _dense(self, inputs: Sequence[torch.Tensor], shapes: _Shapes) -> list[torch.Tensor]:
        """Returns the inputs, with a copy of each that does not lie as the program needs it."""
        last = shapes.last_inputs
        if not (last and last[0](*inputs)):
            pairs = enumerate(zip(self._stored(inputs, shapes), self.inputs, strict=True))
            awkward = [place for place, (x, port) in pairs if not _is_plain_memory(x, port)]
            last = shapes.last_inputs = watch_metadata(inputs), awkward
        dense = list(inputs)
        for place in last[1]:
            dense[place] = self._copy(dense[place], place, shapes)
        return dense

    def _copy(self, x: torch.Tensor, place: int, shapes: _Shapes) -> torch.Tensor:
        allocate = _allocator(self.inputs[place], shapes.inputs[place], torch.device("cpu"))
        return allocate().copy_(x.detach())

    def _run_on_cpu(
        self, executable: Executable, shapes: _Shapes, arguments: list[torch.Tensor]
    ) -> None:
        addresses = list(map(torch.Tensor.data_ptr, arguments))
        if reduce(operator.or_, addresses, 0) % 8:  # Only a view or a buffer starts there.
            for place, x in enumerate(arguments[: len(self.inputs)]):
                if addresses[place] % x.element_size():
                    arguments[place] = self._copy(x, place, shapes)
                    addresses[place] = arguments[place].data_ptr()
        for place in shapes.empty:
            addresses[place] = address_of(_NOTHING)
        if 0 in addresses:
            raise InputError("a tensor's storage has been freed")
        for place in shapes.large:
            use_huge_pages(addresses[place], arguments[place].nbytes)
        executable.call_at(addresses, cast(CallSizes, shapes.sizes))
