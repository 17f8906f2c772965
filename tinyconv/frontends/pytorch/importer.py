"""`from_torch`: a module, an exported program or a saved one, as a `Graph`."""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from tinyconv.errors import Error, GraphError, UnsupportedError
from tinyconv.frontends import arguments as argument
from tinyconv.frontends.builder.graph import Graph, Origin, Value
from tinyconv.frontends.builder.lookups import DATA_DEPENDENT
from tinyconv.frontends.builder.structure import Structure
from tinyconv.frontends.dynamic_sizes import import_fixing
from tinyconv.frontends.pytorch.effects import may_overlap_itself, written_by
from tinyconv.frontends.pytorch.exporting import (
    Export,
    export_module,
    first_line,
    known_placeholders,
    with_strides,
)
from tinyconv.frontends.pytorch.gradients import detaching, parameter_inputs, parameter_names
from tinyconv.frontends.pytorch.guards import stated_conditions
from tinyconv.frontends.pytorch.replay import check_against_module, exports_agree
from tinyconv.frontends.pytorch.state import (
    held_names,
    refuse_statistics,
    refuse_untracked_writes,
    state_of,
)
from tinyconv.frontends.pytorch.tracing import tracing_sizes
from tinyconv.frontends.pytorch.translation import (
    Translation,
    constants,
    example_of,
    functional_form,
    has_converter,
    op_name,
    user_inputs,
    varying_calls,
    written_placeholders,
)
from tinyconv.ir.dtypes import DType


def from_torch(
    module: Any, *example_inputs: Any, shapes: Any = None, parameters: str = "constants"
) -> Graph:
    are_inputs = argument.choice("parameters", parameters, ("constants", "inputs")) == "inputs"
    patterns = _patterns(shapes, module, example_inputs)
    # Exporting and Dynamo each change torch's globals, and then restore them.
    with compile_lock, torch.enable_grad() if are_inputs else nullcontext():
        if isinstance(module, torch.nn.Module):
            graph = _import_module(module, example_inputs, patterns, are_inputs)
        else:
            exported = _exported(module)
            names = parameter_names(exported) if are_inputs else {}
            graph, _ = _import(Export(exported, stated_conditions(exported)), patterns, names)
    _warn_of_fixed_sizes(graph, patterns)
    return graph


def _import_module(
    module: torch.nn.Module, examples: Sequence[Any], patterns: Sequence[Any], are_inputs: bool
) -> Graph:
    names = parameter_names(module) if are_inputs else {}
    export, imported = export_module(module, examples, patterns, are_inputs), None
    if export.depends_on_autograd:
        # A trace with gradients shows what `tc.grad` must know. It serves if it means the same.
        with suppress(Error), torch.inference_mode(False), torch.enable_grad():
            training = export_module(module, examples, patterns, are_inputs, needs_gradients=True)
            if exports_agree(export, training):
                imported = _import(training, patterns, names)
        export.objections.append("it runs differently when gradients are needed")
    graph, carried = imported or _import(export, patterns, names)
    check_against_module(module, export, carried, any(patterns))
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


def _import(
    export: Export, patterns: Sequence[Any], names: Mapping[str, str]
) -> tuple[Graph, list[str]]:
    """Gives the graph, and the names of the buffers and parameters that it writes.

    `names` has the parameters that become inputs, each with that input's name.
    """
    _refuse_overlapping_writes(export.program)
    refuse_untracked_writes(export.program)
    try:
        with (
            detaching(export.program, export.objections),
            tracing_sizes(any(patterns)) as later_branches,
        ):
            exported = functional_form(export.program)
    except (RuntimeError, AssertionError) as error:
        raise UnsupportedError(
            f"torch cannot remove its in-place ops: {first_line(error)}"
        ) from error
    known = known_placeholders(exported)
    inputs = [node for node in user_inputs(exported) if node not in known]
    weights = parameter_inputs(exported, names)
    known = {node: value for node, value in known.items() if node not in weights}
    written, held = written_placeholders(exported), held_names(exported)
    writes = {node: after for node, after in written.items() if node not in known}
    state = state_of(exported, known, _returned(exported))
    calls = varying_calls(exported.graph.nodes, [*inputs, *weights, *state])
    refuse_statistics(exported, state)
    _refuse_unsupported(calls)
    translation = Translation({})
    given = constants(exported, known, set(calls))
    branches = [*export.branches, *later_branches]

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
            translation.state(node, held[node])
        for node in calls:
            translation.call(node)
        for result in _returned(exported):
            translation.output(result)
        for target, after in writes.items():
            translation.write(target, after)
        for before, after in state.items():
            translation.carry(before, after)
        return translation.finish()

    graph = import_fixing(build)
    known = {node: _on_host(value) for node, value in known.items()}
    evaluate = partial(_evaluate, exported, known, [*inputs, *weights])
    values = {v.name: n for n, v in reversed(translation.results.items()) if type(v) is Value}

    def run(tensors: Sequence[Any], dtype: DType) -> list[Any]:
        return evaluate([*_returned(exported), *writes.values()], tensors, dtype)

    def trace(tensors: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(values, evaluate([*values.values()], tensors, "float64"), strict=True))

    graph.origin = Origin("the exported torch program", run, True, trace)
    graph.against_gradients = next(iter(export.objections), "")
    fixed = {leaf: known[n] for leaf, n in enumerate(user_inputs(exported)) if n in known}
    arguments, results = (spec.unflatten(range(spec.num_leaves)) for spec in exported.call_spec)
    graph.structure = Structure(arguments, results, fixed)
    return graph, [name for node, name in held.items() if node in written]


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _exported(source: Any) -> ExportedProgram:
    if isinstance(source, ExportedProgram):
        return source
    if isinstance(source, str | os.PathLike):
        return _load(os.fspath(source))
    raise GraphError(
        f"got {type(source).__name__}; give an nn.Module, an ExportedProgram or a .pt2 file"
    )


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


def _like_example(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """With its axes in the same order in memory, whatever their sizes."""
    if tensor.shape == like.shape:
        return with_strides(tensor, like)
    is_last = like.movedim(1, -1).is_contiguous()
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else tensor.contiguous()


def _returned(exported: ExportedProgram) -> list[Any]:
    """An exported graph also yields the new values of any inputs that the module overwrites."""
    pairs = zip(
        exported.graph_signature.output_specs, exported.graph.output_node().args[0], strict=True
    )
    return [result for spec, result in pairs if spec.kind == OutputKind.USER_OUTPUT]


def _repeats_elements(like: torch.Tensor) -> bool:
    """Tells whether a traced tensor overlaps itself, at the traced sizes or along an open axis."""
    sizes, steps = (
        [n.node.hint if isinstance(n, torch.SymInt) else n for n in numbers]
        for numbers in (like.shape, like.stride())
    )
    if None in (*sizes, *steps):  # A size that depends on data is refused for that.
        return False
    if any(type(n) is not int and not step for n, step in zip(like.shape, steps, strict=True)):
        return True
    return may_overlap_itself(torch.empty_strided(sizes, steps, device="meta"))


def _refuse_overlapping_writes(exported: ExportedProgram) -> None:
    """torch removes these wrongly: it adds up what each copy of an element is changed by."""
    for node in exported.graph.nodes:
        is_op = isinstance(node.target, torch._ops.OpOverload)
        if is_op and torch.Tag.inplace_view not in node.target.tags:
            for target in written_by(node.target, node.args, node.kwargs):
                if _repeats_elements(target.meta["val"]):
                    raise UnsupportedError(
                        f"{op_name(node)} {node.name!r} writes to a tensor whose elements share "
                        "memory, as after `expand`; clone it first"
                    )


def _refuse_unsupported(calls: Sequence[Node]) -> None:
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
