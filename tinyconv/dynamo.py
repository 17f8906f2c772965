"""The backend behind `torch.compile(model, backend="tinyconv")`.

Dynamo hands over a graph whose parameters are inputs, and calls the result for every instance of
the class and every shape. So the work happens on each call: find, or make, the version for these
shapes and these weights. Runs of supported ops become programs, and torch runs the rest.
"""

from __future__ import annotations

import contextlib
import operator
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
TARGETS = {"cpu", "cuda"}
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

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors, self.stamps = tensors, list(map(_stamp, tensors))
        self.views: dict[object, list[torch.Tensor]] = {}
        for tensor in tensors:
            # A broadcast tensor has fewer cells than elements.
            stored = tensor.untyped_storage().nbytes() // tensor.element_size()
            cells = min(tensor.numel(), stored - int(tensor.storage_offset()))
            step = cells // SAMPLED_ELEMENTS + 1
            view = tensor.detach().as_strided((cells // step,), (step,))
            self.views.setdefault((tensor.device, tensor.dtype), []).append(view)
        self.samples = self._samples()

    def _samples(self) -> list[torch.Tensor]:
        return [torch.cat(views).view(torch.uint8) for views in self.views.values()]

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            all(map(operator.is_, tensors, self.tensors))
            and list(map(_stamp, tensors)) == self.stamps
            # Comparing waits for the device, which is forbidden while a CUDA graph is captured.
            and (_is_capturing(tensors) or all(map(torch.equal, self._samples(), self.samples)))
        )


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _is_capturing(tensors: Sequence[torch.Tensor]) -> bool:
    return any(x.is_cuda for x in tensors[:1]) and torch.cuda.is_current_stream_capturing()


@dataclass(frozen=True)
class _Segment:
    program: Program
    inputs: list[Node]
    outputs: list[Node]

    def __call__(self, results: dict[Node, Any]) -> None:
        returned = self.program(*(results[node] for node in self.inputs))
        values = returned if len(self.outputs) > 1 else [returned]
        for node, value in zip(self.outputs, values, strict=True):
            results[node] = torch.as_tensor(value, device=node.meta["val"].device)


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
        self.frozen, self.snapshot = frozen, _Snapshot([tensors[number] for number in frozen])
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
        device = next((x.device for x in (n.meta["val"] for n in inputs) if x.is_cuda), None)
        with torch.cuda.device(device) if device else contextlib.nullcontext():
            target = "cuda" if device else "cpu"
            program = compile(translation.graph, target=target, threads=torch.get_num_threads())
        return _Segment(program, inputs, outputs)

    def matches(self, tensors: Sequence[Any]) -> bool:
        return self.snapshot.matches([tensors[number] for number in self.frozen])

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
        self.versions = [v for v in self.versions if v.snapshot.matches(v.snapshot.tensors)]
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
        if any(
            map(torch.is_autocast_enabled, {x.device.type for x in tensors} & TARGETS)
        ) or not all(x.device.type in TARGETS and x.layout == torch.strided for x in tensors):
            raise UnsupportedError("only dense CPU or CUDA tensors, without autocast, are compiled")
        key = tuple(
            (x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in arguments
        )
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
