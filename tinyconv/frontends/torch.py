"""Imports a PyTorch module through `torch.export`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.aten import CONVERTERS
from tinyconv.frontends.builder import Graph, Origin, Value
from tinyconv.ir.expr import DType
from tinyconv.ir.graph import Namer


def from_torch(module: Any, *example_inputs: Any) -> Graph:
    exported = _export(module, example_inputs)
    # The graph must not change when the module's weights do.
    state = {**exported.state_dict, **exported.constants}
    stored: dict[str, Any] = {}
    for spec in exported.graph_signature.input_specs:
        if spec.kind != InputKind.USER_INPUT:
            stored[spec.arg.name] = copy.deepcopy(state[str(spec.target)].detach())
    _refuse_unsupported(exported)

    graph = Graph()
    _Importer(graph, stored).run(exported)
    structure = exported.call_spec.out_spec

    def run(inputs: Sequence[Any], dtype: DType) -> Sequence[Any]:
        results = _evaluate(exported.graph, stored, inputs, getattr(torch, dtype))
        return _returned(exported, results)

    graph.origin = Origin("the exported torch program", run, structure.unflatten)
    return graph


def _export(module: Any, example_inputs: Sequence[Any]) -> ExportedProgram:
    if not isinstance(module, ExportedProgram):
        if not isinstance(module, torch.nn.Module):
            raise GraphError(
                f"got {type(module).__name__}; give an nn.Module or an ExportedProgram"
            )
        if not example_inputs:
            raise GraphError("from_torch needs an example of each input: from_torch(module, x)")
        examples = pytree.tree_map(_as_example, tuple(example_inputs))
        try:
            module = torch.export.export(module, examples)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise GraphError(
                f"torch cannot export {type(module).__name__} with these inputs: {cause}"
            ) from error
    exported: ExportedProgram = module.run_decompositions({})
    return exported


def _as_example(value: Any) -> Any:
    """A dense tensor of its own: export would specialise on strides, and merge repeated inputs."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return torch.from_numpy(value.copy()) if hasattr(value, "__array_interface__") else value


def _op_name(node: Node) -> str:
    """ "conv2d" for any overload of `aten.conv2d`."""
    return str(getattr(node.target, "overloadpacket", node.target).__name__)  # type: ignore[union-attr]


def _dynamic_nodes(exported: ExportedProgram) -> list[Node]:
    """The calls that depend on an input and yield something."""
    dynamic, calls = set(), []
    for node in exported.graph.nodes:
        if node.op == "placeholder" and node.name in exported.graph_signature.user_inputs:
            dynamic.add(node)
        elif (
            node.op == "call_function" and node.users and dynamic.intersection(node.all_input_nodes)
        ):
            dynamic.add(node)
            calls.append(node)
    return calls


def _returned(exported: ExportedProgram, results: Sequence[Any]) -> list[Any]:
    """An exported graph also yields the new values of any inputs that the module overwrites."""
    pairs = zip(exported.graph_signature.output_specs, results, strict=True)
    return [result for spec, result in pairs if spec.kind == OutputKind.USER_OUTPUT]


def _refuse_unsupported(exported: ExportedProgram) -> None:
    changed = [
        s.target
        for s in exported.graph_signature.output_specs
        if s.kind == OutputKind.BUFFER_MUTATION
    ]
    if changed:
        raise UnsupportedError(
            f"the module changes {changed[0]} as it runs, as batch norm does in training mode; "
            "call .eval() on it first"
        )
    missing = {
        _op_name(n): n.name for n in _dynamic_nodes(exported) if _op_name(n) not in CONVERTERS
    }
    if missing:
        listed = ", ".join(f"{op} (node {name!r})" for op, name in missing.items())
        raise UnsupportedError(
            f"these torch ops are not supported: {listed}; see docs/ops.md for those that are"
        )


class _Importer:
    """Walks the exported graph. Whatever no input affects is left to torch, and stays a tensor."""

    def __init__(self, graph: Graph, stored: dict[str, Any]) -> None:
        self.graph = graph
        self.results = dict(stored)
        self.names: set[str] = set()
        self.new_name = Namer(self.names)

    def resolve(self, argument: Any) -> Any:
        return map_arg(argument, lambda node: self.results[node.name])

    def name(self, node: Node) -> str:
        """A leaf module's path, such as layer1.0.conv1, or else the name in the exported graph."""
        path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
        is_layer = path and kind.startswith("torch.nn.") and not kind.endswith("Sequential")
        is_main = _op_name(node) != "pad" or "Pad" in kind
        self.names.add(name := self.new_name(path if is_layer and is_main else node.name))
        return name

    def run(self, exported: ExportedProgram) -> None:
        dynamic = set(_dynamic_nodes(exported))
        for node in exported.graph.nodes:
            if node.op == "placeholder" and node.name not in self.results:
                self.results[node.name] = self.input(node)
            elif node in dynamic:
                convert = CONVERTERS[_op_name(node)]
                args, kwargs = self.resolve((node.args, node.kwargs))
                self.results[node.name] = convert(*args, **kwargs, name=self.name(node))
            elif node.op == "call_function" and node.users:
                args, kwargs = self.resolve((node.args, node.kwargs))
                self.results[node.name] = node.target(*args, **kwargs)
            elif node.op == "output":
                for result in _returned(exported, self.resolve(node.args[0])):
                    self.output(result)

    def input(self, node: Node) -> Any:
        example = node.meta["val"]
        if not isinstance(example, torch.Tensor):
            return example  # export has fixed a Python value
        if not all(isinstance(size, int) for size in example.shape):
            raise UnsupportedError(
                f"input {node.name!r} has the dynamic shape {tuple(example.shape)}; "
                "export a static one"
            )
        self.names.add(node.name)
        return self.graph.input(node.name, tuple(example.shape), example.dtype)

    def output(self, result: Any) -> None:
        if isinstance(result, torch.Tensor):
            result = self.graph.constant(result, result.dtype)
        if not isinstance(result, Value):
            raise UnsupportedError(f"the module returns {result!r}; every result must be a tensor")
        self.graph.output(result)


def _evaluate(
    graph: Any, stored: dict[str, Any], inputs: Sequence[Any], dtype: torch.dtype
) -> list[Any]:
    """Run the exported graph with torch, with every float in `dtype` or a wider one."""

    def widen(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.promote_types(value, dtype)
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(widen(value.dtype))
        return value

    results, remaining = dict(stored), iter(inputs)
    for node in graph.nodes:
        if node.op == "placeholder" and node.name not in stored:
            example = node.meta["val"]
            results[node.name] = next(remaining) if isinstance(example, torch.Tensor) else example
            continue
        args, kwargs = pytree.tree_map(
            widen, map_arg((node.args, node.kwargs), lambda n: results[n.name])
        )
        if node.op == "call_function" and node.users:
            results[node.name] = node.target(*args, **kwargs)
    return list(args[0])
