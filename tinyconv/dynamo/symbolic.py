"""One program for all the sizes that Dynamo has left symbolic in a graph.

That takes a graph which only computes new tensors, as the trace of its first call shows, and which
`from_torch` can import whole. Any other gets a plan for each shape.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tinyconv.dynamo.planning import layout_of
from tinyconv.dynamo.screening import example
from tinyconv.dynamo.tracing import Trace, is_dense, root
from tinyconv.errors import UnsupportedError
from tinyconv.frontends.pytorch.importer import from_torch
from tinyconv.ir import ops
from tinyconv.ir.binding import bind
from tinyconv.ir.index import row_major
from tinyconv.ir.sizes import is_dynamic
from tinyconv.ir.types import Shape
from tinyconv.program import compile
from tinyconv.runtime.cpu.sizes import REMEMBERED_SIZES


def _name(size: Any) -> str | None:
    return str(size) if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


class Signature:
    """Which of a graph's arguments have symbolic sizes, and which only repeat one of those."""

    def __init__(self, placeholders: Sequence[Node]) -> None:
        examples = list(map(example, placeholders))
        self.names = {
            place: list(map(_name, x.shape))
            for place, x in enumerate(examples)
            if isinstance(x, torch.Tensor) and any(map(_name, x.shape))
        }
        axes = {n: (p, a) for p, own in self.names.items() for a, n in enumerate(own) if n}
        self.repeats = {p: axes[n] for p, x in enumerate(examples) if (n := _name(x)) in axes}
        unused = (p for p, node in enumerate(placeholders) if _name(examples[p]) and not node.users)
        self.ignored = {*self.repeats, *unused}  # such as a stride


def _strides(shape: Shape, order: Sequence[int]) -> list[int]:
    steps = row_major([max(shape[axis], 1) for axis in order])
    return [steps[order.index(axis)] for axis in range(len(shape))]


def _order(like: torch.Tensor) -> list[int]:
    return sorted(range(like.ndim), key=lambda axis: (-like.stride()[axis], -like.shape[axis]))


def gives_new_tensors(trace: Trace) -> bool:
    def is_new(node: Any) -> bool:
        if not isinstance(node, Node) or root(node).op == "placeholder":
            return False
        like, whole = node.meta["val"], root(node).meta["val"]
        fills = isinstance(whole, torch.Tensor) and is_dense(whole) and like.nbytes == whole.nbytes
        is_usual = node.meta["mode"] == trace.mode
        return fills and is_usual and _strides(like.shape, _order(like)) == list(like.stride())

    calls = (node for node in trace.graph.nodes if node.op == "call_function")
    devices = {node.meta["device"] for node in calls if "device" in node.meta}
    are_new = all(map(is_new, trace.results)) and len(devices) == 1
    return are_new and len(set(map(root, trace.results))) == len(trace.results)


class OpenPlan:
    """`places` are those of the tensors among `arguments`, of which it uses only the others."""

    refusals: tuple[str, ...] = ()

    def __init__(
        self,
        module: GraphModule,
        signature: Signature,
        arguments: Sequence[Any],
        places: Sequence[int],
        trace: Trace,
        constants: Mapping[int, torch.Tensor],
        **options: Any,
    ) -> None:
        self._numbers = [n for n in range(len(trace.inputs)) if n not in constants]
        if any(number >= len(places) for number in self._numbers):
            raise UnsupportedError("the graph holds a tensor that may change")
        fixed = {places[n]: x.detach() for n, x in constants.items() if n < len(places)}
        varying = [places[number] for number in self._numbers]

        class Whole(torch.nn.Module):
            def forward(self, *tensors: torch.Tensor) -> Any:
                given = (
                    dict(enumerate(arguments)) | fixed | dict(zip(varying, tensors, strict=True))
                )
                given |= {
                    place: given[p].shape[axis] for place, (p, axis) in signature.repeats.items()
                }
                return tuple(trace.structure.flatten_up_to(module.forward(*given.values())))

        nodes = [trace.inputs[number] for number in self._numbers]
        examples = [torch.zeros_like(n.meta["val"], device=n.meta["device"]) for n in nodes]
        shapes = [
            [name or size for name, size in zip(signature.names[place], x.shape, strict=True)]
            if place in signature.names
            else None
            for place, x in zip(varying, examples, strict=True)
        ]
        graph = from_torch(Whole(), *examples, shapes=shapes)
        network, results = graph.network, [node.meta["val"] for node in trace.results]
        sizes = (
            pair
            for p, x in zip(graph.outputs, results, strict=True)
            for pair in zip(p.sizes, x.shape, strict=True)
        )
        if (
            graph.state
            or graph.writes
            or any(is_dynamic(size) and given == 1 for size, given in sizes)
        ):
            raise UnsupportedError("the example does not show the strides at other sizes")

        laid = dict(network.by_name)
        for node, given in zip(network.inputs, nodes, strict=True):
            type_ = replace(node.type, layout=layout_of(given))
            laid[node.name] = replace(node, op=ops.Input(type_), type=type_)
        pairs = zip(network.outputs, trace.results, strict=True)
        outputs = tuple(replace(output, layout=layout_of(node)) for output, node in pairs)
        graph = graph.with_network(replace(network, nodes=tuple(laid.values()), outputs=outputs))
        self._device, self._structure = trace.results[0].meta["device"], trace.structure
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            self._program = compile(
                graph, target=self._device.type, threads=torch.get_num_threads(), **options
            )
        self._results = [
            (network[o.value].type.shape, x) for o, x in zip(outputs, results, strict=True)
        ]
        self._forms = lru_cache(REMEMBERED_SIZES)(self._forms_for)

    def _forms_for(self, *shapes: Shape) -> list[tuple[Shape, list[int], torch.dtype]]:
        self._program.backend.admit(*shapes)
        sizes = self._program.shape_function.read(shapes)
        found = ((bind(shape, sizes), like) for shape, like in self._results)
        return [(shape, _strides(shape, _order(like)), like.dtype) for shape, like in found]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Raises InputError, having done nothing, if it does not take their sizes."""
        ports = zip(self._numbers, self._program.inputs, strict=True)
        inputs = [tensors[number].permute(port.layout.order) for number, port in ports]
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            for shape, strides, dtype in self._forms(*[tuple(x.shape) for x in inputs])
        ]
        stored = zip(results, self._program.outputs, strict=True)
        self._program.run_into(inputs, [y.permute(port.layout.order) for y, port in stored])
        return self._structure.unflatten(results)
