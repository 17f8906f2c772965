"""The backend behind `torch.compile(model, backend="tinyconv")`.

Dynamo hands over a graph whose parameters are inputs, and calls the result for every instance of
the class and every shape. So the work happens on each call: find, or make, the version for these
shapes and these weights. Runs of supported ops become programs, and torch runs the rest.
"""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from tinyconv.errors import Error, UnsupportedError
from tinyconv.frontends.functions import Mask
from tinyconv.frontends.pytorch.importer import as_example, first_line, known_placeholders
from tinyconv.frontends.pytorch.translation import (
    Translation,
    call_with_torch,
    constants,
    functional_form,
    op_name,
    user_inputs,
    varying_calls,
)
from tinyconv.program import Program, compile

MOST_VERSIONS = 8  # of the weights, for one shape; after that they are passed in on each call
MOST_SHAPES = 32
SAMPLED_ELEMENTS = 64


def backend(module: GraphModule, example_inputs: Sequence[Any], **hints: Any) -> Callable[..., Any]:
    """`hints` are torch.compile's `mode` and `options`, which are meant for its own backend."""
    return _Compiled(module)


def _is_weight(placeholder: Node) -> bool:
    example = placeholder.meta.get("example_value")
    is_static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (
        isinstance(example, torch.nn.Parameter)
        or bool(is_static)
        or "_buffers_" in placeholder.name
    )


class _Snapshot:
    """Notices when a weight is replaced or written to.

    torch's version counter misses writes through `.data` and NumPy, fused optimisers and
    batch-norm statistics, so a sample of the elements is compared as well.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        cells = storage[tensor.storage_offset() * tensor.element_size() :].view(
            f"V{tensor.element_size()}"
        )
        self.sample = cells[: tensor.numel() : tensor.numel() // SAMPLED_ELEMENTS + 1]
        self.state = self._state()

    def _state(self) -> tuple[int, int, bytes]:
        version = 0 if self.tensor.is_inference() else self.tensor._version
        return self.tensor.data_ptr(), version, self.sample.tobytes()

    def matches(self, tensor: torch.Tensor) -> bool:
        return (
            tensor is self.tensor
            and tensor.data_ptr() == self.state[0]
            and self._state() == self.state
        )


@dataclass(frozen=True)
class _Segment:
    program: Program
    inputs: list[Node]
    outputs: list[Node]

    def __call__(self, results: dict[Node, Any]) -> None:
        arrays = self.program.run_flat(*(results[node] for node in self.inputs))
        results.update(zip(self.outputs, map(torch.from_numpy, arrays), strict=True))


def _with_torch(node: Node, results: dict[Node, Any]) -> None:
    results[node] = call_with_torch(node, results)


def _with_items(node: Node) -> list[Node]:
    """A call, and the nodes that pick its results apart; a tuple cannot cross between engines."""
    is_tuple = isinstance(node.meta.get("val"), tuple | list)
    return [node, *(user for user in node.users if is_tuple and user.users)]


def _translate(nodes: Sequence[Node], known: dict[Node, Any]) -> tuple[Translation, list[Node]]:
    operands = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    inputs = [source for source in operands if source not in known and source not in nodes]
    translation = Translation({source: known[source] for source in operands if source in known})
    for node in inputs:
        translation.input(node)
    for node in nodes:
        translation.call(node)
    return translation, inputs


class _Version:
    """The graph for one set of shapes, with the arguments numbered `frozen` as constants."""

    def __init__(
        self, exported: ExportedProgram, tensors: Sequence[Any], frozen: Sequence[int]
    ) -> None:
        self.exported, self.inputs = exported, user_inputs(exported)
        self.snapshots = {number: _Snapshot(tensors[number]) for number in frozen}
        known = known_placeholders(exported) | {self.inputs[i]: tensors[i].detach() for i in frozen}
        calls = varying_calls(
            exported.graph.nodes, [node for node in self.inputs if node not in known]
        )
        self.known = constants(exported, known, set(calls))
        self.refusals: dict[str, str] = {}

        items = {item for node in calls for item in _with_items(node)[1:]}
        groups = [_with_items(node) for node in calls if node not in items]
        self.steps: list[Callable[[dict[Node, Any]], None]] = []
        for supported, run in groupby(groups, self._is_supported):
            nodes = [node for group in run for node in group]
            self.steps += (
                [self._compile(nodes)] if supported else [partial(_with_torch, n) for n in nodes]
            )

    def _is_supported(self, group: list[Node]) -> bool:
        try:
            translation, _ = _translate(group, self.known)
            if isinstance(result := translation.results[group[0]], Mask):
                raise UnsupportedError(f"{op_name(group[0])} {result.name!r}: it gives booleans")
        except Error as error:
            self.refusals.setdefault(op_name(group[0]), str(error))
            return False
        return True

    def _compile(self, nodes: list[Node]) -> Callable[[dict[Node, Any]], None]:
        translation, inputs = _translate(nodes, self.known)
        inside = set(nodes)
        outputs = [n for n in nodes if len(_with_items(n)) == 1 and not inside.issuperset(n.users)]
        if not outputs:
            return lambda results: None
        for node in outputs:
            translation.output(translation.results[node])
        return _Segment(
            compile(translation.graph, threads=torch.get_num_threads()), inputs, outputs
        )

    def matches(self, tensors: Sequence[Any]) -> bool:
        return all(snapshot.matches(tensors[number]) for number, snapshot in self.snapshots.items())

    def __call__(self, tensors: Sequence[Any]) -> Any:
        results = dict(zip(self.inputs, tensors, strict=True)) | self.known
        for step in self.steps:
            step(results)

        def result(node: Node) -> Any:
            value = results[node]
            return (
                value.clone() if node in self.known and isinstance(value, torch.Tensor) else value
            )

        returned, by_name = [], {node.name: x for node, x in zip(self.inputs, tensors, strict=True)}
        values = map_arg(self.exported.graph.output_node().args[0], result)
        for spec, value in zip(self.exported.graph_signature.output_specs, values, strict=True):
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                by_name[str(spec.target)].copy_(value)
            else:
                returned.append(value)
        return pytree.tree_unflatten(returned, self.exported.call_spec.out_spec)


class _WithFixedNumbers(torch.nn.Module):
    """Dynamo's graph as a function of its tensors alone; sizes arrive as arguments too."""

    def __init__(self, module: GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.module = module
        self.numbers = {i: x for i, x in enumerate(arguments) if not isinstance(x, torch.Tensor)}

    def forward(self, *tensors: torch.Tensor) -> Any:
        arguments = list(tensors)
        for position, number in self.numbers.items():
            arguments.insert(position, number)
        return self.module(*arguments)


class _Shape:
    """The versions compiled for one set of argument shapes."""

    def __init__(
        self, module: GraphModule, arguments: Sequence[Any], tensors: Sequence[Any]
    ) -> None:
        try:
            examples = tuple(map(as_example, tensors))
            self.exported = functional_form(
                torch.export.export(_WithFixedNumbers(module, arguments), examples)
            )
        except Exception as error:
            raise UnsupportedError(f"torch cannot export it: {first_line(error)}") from error
        signature = self.exported.graph_signature
        if any(
            op_name(node) == "as_strided"
            for node in self.exported.graph.nodes
            if node.op == "call_function"
        ):
            raise UnsupportedError("as_strided depends on how torch lays out its tensors")
        if any(spec.kind == InputKind.TOKEN for spec in signature.input_specs):
            raise UnsupportedError("it has side effects")

        placeholders = zip(
            (n for n in module.graph.nodes if n.op == "placeholder"), arguments, strict=True
        )
        is_weight = [_is_weight(node) for node, x in placeholders if isinstance(x, torch.Tensor)]
        written = set(signature.user_inputs_to_mutate.values())
        inputs = enumerate(user_inputs(self.exported))
        self.weights = [i for i, node in inputs if is_weight[i] and node.name not in written]
        self.versions: list[_Version] = []
        self.made = 0

    def version(self, tensors: Sequence[Any]) -> _Version:
        for version in self.versions:
            if version.matches(tensors):
                return version
        # A version whose own weights have changed can never match again.
        self.versions = [
            v for v in self.versions if all(s.matches(s.tensor) for s in v.snapshots.values())
        ]
        self.made += 1
        self.versions.append(
            _Version(self.exported, tensors, self.weights if self.made <= MOST_VERSIONS else ())
        )
        return self.versions[-1]


class _Compiled:
    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.shapes: OrderedDict[object, _Shape | str] = OrderedDict()
        self.warned: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn(f"tinyconv: {message}", stacklevel=2)

    def __call__(self, *arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        try:
            version = self._shape(arguments, tensors).version(tensors)
        except Error as error:
            self.warn(f"this call runs in torch, because {error}")
            return self.module(*arguments)
        if version.refusals and "ops" not in self.warned:
            self.warned.add("ops")
            self.warn(
                "these ops run in torch, and the rest is compiled: "
                + "; ".join(version.refusals.values())
            )
        with torch.no_grad():
            return version(tensors)

    def _shape(self, arguments: Sequence[Any], tensors: Sequence[torch.Tensor]) -> _Shape:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise UnsupportedError("it needs gradients; call the model under torch.no_grad()")
        if torch.is_autocast_enabled("cpu") or not all(
            x.is_cpu and x.layout == torch.strided for x in tensors
        ):
            raise UnsupportedError("only dense CPU tensors, without autocast, are compiled")
        key = tuple((x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments)
        if key not in self.shapes:
            try:
                self.shapes[key] = _Shape(self.module, arguments, tensors)
            except UnsupportedError as error:
                self.shapes[key] = str(error)
            if len(self.shapes) > MOST_SHAPES:
                self.shapes.popitem(last=False)
        self.shapes.move_to_end(key)
        if isinstance(shape := self.shapes[key], str):
            raise UnsupportedError(shape)
        return shape
