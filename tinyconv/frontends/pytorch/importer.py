"""`from_torch`: a module, an exported program or a saved one, as a `Graph`."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from tinyconv.errors import GraphError, UnsupportedError
from tinyconv.frontends import arguments as argument
from tinyconv.frontends.builder.graph import Carried, Graph, Origin, Value
from tinyconv.frontends.builder.lookups import DATA_DEPENDENT
from tinyconv.frontends.builder.structure import Structure
from tinyconv.frontends.open_sizes import import_fixing
from tinyconv.frontends.pytorch.effects import may_overlap_itself, written_by
from tinyconv.frontends.pytorch.gradients import (
    detaching,
    parameter_inputs,
    parameter_names,
    watching_gradients,
)
from tinyconv.frontends.pytorch.tracing import Branch, tracing_sizes, whole_recurrences
from tinyconv.frontends.pytorch.translation import (
    Translation,
    constants,
    example_of,
    functional_form,
    has_converter,
    op_name,
    state_of,
    user_inputs,
    varying_calls,
)
from tinyconv.ir.dtypes import DType


def from_torch(
    module: Any, *example_inputs: Any, shapes: Any = None, parameters: str = "constants"
) -> Graph:
    are_inputs = argument.choice("parameters", parameters, ("constants", "inputs")) == "inputs"
    patterns = _patterns(shapes, module, example_inputs)
    # Exporting and Dynamo each change torch's globals, and then restore them.
    with (
        compile_lock,
        whole_recurrences(),
        watching_gradients(are_inputs) as objections,
        tracing_sizes() if any(patterns) else nullcontext() as branches,
    ):
        exported = _exported(module, example_inputs, patterns)
        branches = _stated_conditions(exported) if branches is None else branches
        names = parameter_names(module, exported) if are_inputs else {}
        graph = _import(exported, patterns, branches, names, objections)
    _warn_of_fixed_sizes(graph, patterns)
    return graph


def _patterns(shapes: Any, module: Any, examples: Sequence[Any]) -> list[list[Any] | None]:
    """For each tensor, None or a list with a name for each open axis and None for the others."""
    if shapes is None:
        return []
    if not isinstance(module, torch.nn.Module):
        raise GraphError("shapes is for an nn.Module; an exported program has its own")
    tensors = [x for x in pytree.tree_leaves(tuple(examples)) if hasattr(x, "shape")]
    if (
        not isinstance(shapes, list | tuple)
        or len(shapes) != len(tensors)
        or not all(pattern is None or argument.is_sequence(pattern) for pattern in shapes)
    ):
        raise GraphError(
            f"shapes is {shapes!r}; give a list with a shape or None for each of the "
            f"{len(tensors)} tensors, such as [('n', 3, 'h', 'w')]"
        )
    sizes: dict[str, int] = {}
    for pattern, x in zip(shapes, tensors, strict=True):
        pairs = zip(pattern or (), x.shape, strict=False)
        given = tuple(sizes.setdefault(p, n) if isinstance(p, str) else p for p, n in pairs)
        if pattern is not None and (len(pattern), given) != (x.ndim, tuple(x.shape)):
            raise GraphError(f"shapes has {pattern!r} for an example of shape {tuple(x.shape)}")
    return [pattern and [n if isinstance(n, str) else None for n in pattern] for pattern in shapes]


def _warn_of_fixed_sizes(graph: Graph, patterns: Sequence[Any]) -> None:
    """Nobody is surprised that the channels are."""
    for port, pattern in zip(graph.inputs, patterns, strict=False):
        for axis, (name, size) in enumerate(zip(pattern or (), port.shape, strict=False)):
            if name and axis != 1 and isinstance(size, int):
                message = (
                    f"tinyconv: the size {name!r} is fixed, since the module takes only {size}"
                )
                warnings.warn(message, stacklevel=4)


def _stated_conditions(exported: ExportedProgram) -> list[Branch]:
    """The ranges of its dynamic dimensions, less the 2 from which torch starts them all."""
    found = []
    for size, bounds in exported.range_constraints.items():
        tests = [size >= bounds.lower] if bounds.lower > 2 else []
        tests += [size <= bounds.upper] if bounds.upper.is_Integer else []
        found += [(test, "the exported program") for test in tests]
    for node in exported.graph.nodes:
        if node.target is torch.ops.aten._assert_scalar.default and node.all_input_nodes:
            found.append((node.args[0].meta["val"].node.expr, "the exported program"))
    return [(test, where) for test, where in found if not free_unbacked_symbols(test)]


def _import(
    exported: ExportedProgram,
    patterns: Sequence[Any],
    branches: Sequence[Branch],
    names: Mapping[str, str],
    objections: list[str],
) -> Graph:
    """`names` has the parameters that become inputs, each with that input's name."""
    _refuse_overlapping_writes(exported)
    try:
        with detaching(exported, objections):
            exported = functional_form(exported)
    except RuntimeError as error:
        raise UnsupportedError(
            f"torch cannot remove its in-place ops: {first_line(error)}"
        ) from error
    known = known_placeholders(exported)
    inputs = [node for node in user_inputs(exported) if node not in known]
    weights = parameter_inputs(exported, names)
    known = {node: value for node, value in known.items() if node not in weights}
    state = state_of(exported)
    calls = varying_calls(exported.graph.nodes, [*inputs, *weights, *state])
    _refuse_unsupported(exported, calls)
    translation = Translation({})
    given = constants(exported, known, set(calls))

    def build(fixed: dict[str, int]) -> Graph:
        nonlocal translation
        translation = Translation(given, fixed)
        for node, pattern in zip_longest(inputs, patterns):
            translation.input(node, pattern)
        for node, name in weights.items():
            translation.input(node, None, name)
        for test, where in branches:
            translation.symbols.assume(
                test, f"that differs from the example, for a test in {where}"
            )
        for node in state:
            translation.state(node)
        for node in calls:
            translation.call(node)
        for result in _returned(exported):
            translation.output(result)
        for before, after in state.items():
            names = (translation.value(node).name for node in (before, after))
            translation.graph.state.append(Carried(*names))
        return translation.finish()

    graph = import_fixing(build)
    known = {node: _on_host(value) for node, value in known.items()}
    evaluate = partial(_evaluate, exported, known, [*inputs, *weights])
    values = {v.name: n for n, v in reversed(translation.results.items()) if type(v) is Value}

    def run(tensors: Sequence[Any], dtype: DType) -> list[Any]:
        return evaluate(_returned(exported), tensors, dtype)

    def trace(tensors: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(values, evaluate([*values.values()], tensors, "float64"), strict=True))

    graph.origin = Origin("the exported torch program", run, True, trace, "; ".join(objections[:1]))
    fixed = {leaf: known[n] for leaf, n in enumerate(user_inputs(exported)) if n in known}
    arguments, results = (spec.unflatten(range(spec.num_leaves)) for spec in exported.call_spec)
    graph.structure = Structure(arguments, results, fixed)
    return graph


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _exported(
    module: Any, example_inputs: Sequence[Any], patterns: Sequence[Any]
) -> ExportedProgram:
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
    examples, dynamic = (
        pytree.tree_map(as_example, tuple(example_inputs)),
        torch.export.ShapesCollection(),  # type: ignore[no-untyped-call]
    )
    tensors = (x for x in pytree.tree_leaves(examples) if isinstance(x, torch.Tensor))
    for x, pattern in zip(tensors, patterns, strict=False):
        dynamic[x] = {
            axis: torch.export.Dim.AUTO for axis, name in enumerate(pattern or ()) if name
        }
    try:
        return torch.export.export(
            module, examples, dynamic_shapes=dynamic if any(patterns) else None
        )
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


def _like_example(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """With its axes in the same order in memory, whatever their sizes."""
    if tensor.shape == like.shape:
        return _with_strides(tensor, like)
    is_last = like.movedim(1, -1).is_contiguous()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else tensor.contiguous()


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
    for before in state_of(exported):
        name = exported.graph_signature.inputs_to_buffers[before.name]
        if name.rpartition(".")[2] in ("running_mean", "running_var", "num_batches_tracked"):
            raise UnsupportedError(
                f"the module changes {name} as it runs, as batch norm does in training "
                "mode; call .eval() on it first"
            )
        if not before.meta["val"].is_floating_point():
            raise UnsupportedError(f"the module changes {name} as it runs; state must be floats")
    for node in calls:
        sized = (x for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
        if free_unbacked_symbols([size for x in sized for size in x.shape]):
            raise UnsupportedError(
                f"{op_name(node)} {node.name!r}: {DATA_DEPENDENT}; import the part of the model "
                'before it, or let torch.compile(model, backend="tinyconv") cut it there'
            )
    missing = {op_name(n): n.name for n in calls if not has_converter(n)}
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
                args = _like_example(args[0], example_of(node.all_input_nodes[0])), *args[1:]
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
