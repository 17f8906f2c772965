"""`from_torch`: a module, an exported program or a saved one, as a `Graph`."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends.builder.graph import Graph, Origin, Value
from tinyconv.frontends.builder.structure import Structure
from tinyconv.frontends.pytorch.aten import CONVERTERS
from tinyconv.frontends.pytorch.effects import may_overlap_itself, written_by
from tinyconv.frontends.pytorch.translation import (
    Translation,
    constants,
    functional_form,
    op_name,
    user_inputs,
    varying_calls,
)
from tinyconv.ir.dtypes import DType


def from_torch(module: Any, *example_inputs: Any) -> Graph:
    exported = _exported(module, example_inputs)
    _refuse_overlapping_writes(exported)
    try:
        exported = functional_form(exported)
    except RuntimeError as error:
        raise UnsupportedError(
            f"torch cannot remove its in-place ops: {first_line(error)}"
        ) from error
    known = known_placeholders(exported)
    inputs = [node for node in user_inputs(exported) if node not in known]
    calls = varying_calls(exported.graph.nodes, inputs)
    _refuse_unsupported(exported, calls)

    translation = Translation(constants(exported, known, set(calls)))
    for node in inputs:
        translation.input(node)
    for node in calls:
        translation.call(node)
    for result in map_arg(_returned(exported), translation.results.__getitem__):
        translation.output(result)

    known = {node: _on_host(value) for node, value in known.items()}
    evaluate = partial(_evaluate, exported, known, inputs)
    values = {v.name: n for n, v in reversed(translation.results.items()) if type(v) is Value}

    def run(tensors: Sequence[Any], dtype: DType) -> list[Any]:
        return evaluate(_returned(exported), tensors, dtype)

    def trace(tensors: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(values, evaluate([*values.values()], tensors, "float64"), strict=True))

    graph = translation.graph
    graph.origin = Origin("the exported torch program", run, True, trace)
    fixed = {leaf: known[n] for leaf, n in enumerate(user_inputs(exported)) if n in known}
    arguments, results = (spec.unflatten(range(spec.num_leaves)) for spec in exported.call_spec)
    graph.structure = Structure(arguments, results, fixed)
    return graph


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _exported(module: Any, example_inputs: Sequence[Any]) -> ExportedProgram:
    if isinstance(module, ExportedProgram):
        return module
    if isinstance(module, str | os.PathLike):
        return _load(os.fspath(module))
    if not isinstance(module, torch.nn.Module):
        raise GraphError(
            f"got {type(module).__name__}; give an nn.Module, an ExportedProgram or a .pt2 file"
        )
    if not example_inputs:
        raise GraphError("from_torch needs an example of each input: from_torch(module, x)")
    try:
        return torch.export.export(module, pytree.tree_map(as_example, tuple(example_inputs)))
    except Exception as error:
        kind = type(module).__name__
        raise GraphError(
            f"torch cannot export {kind} with these inputs: {first_line(error)}"
        ) from error


def _load(path: str) -> ExportedProgram:
    try:
        with open(path, "rb") as file:
            zipfile.ZipFile(file)  # torch logs whole tracebacks about a file that is no archive
            file.seek(0)
            return torch.export.load(file)
    except Exception as error:
        raise GraphError(
            f"cannot read {path!r} as a file from torch.export.save: {first_line(error)}"
        ) from error


def _with_strides(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy. One that is broadcast becomes dense."""
    if 0 in like.stride():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)


def as_example(value: Any) -> Any:
    """A tensor of its own, since export would merge repeated inputs. Strides decide what a write
    through `reshape` or `contiguous` reaches, so they stay.
    """
    if isinstance(value, torch.Tensor):
        is_strided = value.layout == torch.strided
        return _with_strides(value.detach(), value) if is_strided else value.detach().clone()
    return torch.from_numpy(value.copy()) if hasattr(value, "__array_interface__") else value


def known_placeholders(exported: ExportedProgram) -> dict[Node, Any]:
    """Copies of the weights, so that later training changes nothing, and any Python arguments."""
    state = {**exported.state_dict, **exported.constants}
    placeholders = (node for node in exported.graph.nodes if node.op == "placeholder")
    known = {}
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT:
            known[node] = state[str(spec.target)].detach().clone()
        elif not isinstance(node.meta["val"], torch.Tensor):
            known[node] = node.meta["val"]
    return known


def _returned(exported: ExportedProgram) -> list[Any]:
    """An exported graph also yields the new values of any inputs that the module overwrites."""
    pairs = zip(
        exported.graph_signature.output_specs, exported.graph.output_node().args[0], strict=True
    )
    return [result for spec, result in pairs if spec.kind == OutputKind.USER_OUTPUT]


def _refuse_overlapping_writes(exported: ExportedProgram) -> None:
    """torch removes these wrongly: it adds up what each copy of an element is changed by."""
    for node in exported.graph.nodes:
        is_op = isinstance(node.target, torch._ops.OpOverload)
        if is_op and torch.Tag.inplace_view not in node.target.tags:
            for target in written_by(node.target, node.args, node.kwargs):
                like = target.meta["val"]
                if all(
                    type(n) is int for n in (*like.shape, *like.stride())
                ) and may_overlap_itself(like):
                    raise UnsupportedError(
                        f"{op_name(node)} {node.name!r} writes to a tensor whose elements share "
                        "memory, as after `expand`; clone it first"
                    )


def _refuse_unsupported(exported: ExportedProgram, calls: Sequence[Node]) -> None:
    for spec in exported.graph_signature.output_specs:
        if spec.kind == OutputKind.BUFFER_MUTATION:
            raise UnsupportedError(
                f"the module changes {spec.target} as it runs, as batch norm does in training "
                "mode; call .eval() on it first"
            )
    missing = {op_name(n): n.name for n in calls if op_name(n) not in CONVERTERS}
    if missing:
        listed = ", ".join(f"{op} (node {name!r})" for op, name in missing.items())
        raise UnsupportedError(
            f"these torch ops are not supported: {listed}; "
            'torch.compile(model, backend="tinyconv") leaves them to torch'
        )


def _evaluate(
    exported: ExportedProgram,
    known: dict[Node, Any],
    inputs: Sequence[Node],
    wanted: list[Any],
    tensors: Sequence[Any],
    dtype: DType,
) -> list[Any]:
    """Run the exported graph on the host, with every float in `dtype` or a wider one."""

    def widen(value: Any) -> Any:
        value = torch.device("cpu") if isinstance(value, torch.device) else _on_host(value)
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.promote_types(value, getattr(torch, dtype))
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(widen(value.dtype))
        return value

    results = known | dict(zip(inputs, tensors, strict=True))
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            results[node] = getattr(exported.graph_module, node.target)
        elif node.op == "call_function" and node.users:
            arguments = map_arg((node.args, node.kwargs), results.__getitem__)
            args, kwargs = pytree.tree_map(widen, arguments)
            is_nearest = "upsample_nearest" in op_name(node)
            if is_nearest:  # which pixels it takes depends on the strides
                args = _with_strides(args[0], node.all_input_nodes[0].meta["val"]), *args[1:]
            if op_name(node) in ("view", "_unsafe_view") and isinstance(args[1], list):
                results[node] = args[0].reshape(args[1])  # the strides here are not the example's
            elif is_nearest and node.meta["val"].dtype != args[0].dtype:
                # Which pixels are nearest depends on the dtype, so x goes through in two halves.
                high = args[0].float()
                halves = high, (args[0] - high).nan_to_num().float()
                results[node] = sum(
                    node.target(half, *args[1:], **kwargs).double() for half in halves
                )
            else:
                results[node] = node.target(*args, **kwargs)
    return [widen(result) for result in map_arg(wanted, results.__getitem__)]
