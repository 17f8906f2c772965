"""`from_torch`: turns a module, an exported program or a saved one into a `Graph`.

This module checks the arguments and calls the steps in turn. The package's docstring lists them.
"""

from __future__ import annotations

import os
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tinyconv.errors import Error, GraphError
from tinyconv.frontends import arguments
from tinyconv.frontends.builder.graph import Graph, Value
from tinyconv.frontends.builder.origin import Origin
from tinyconv.frontends.dynamic_sizes import build_until_sizes_settle
from tinyconv.frontends.pytorch.cross_check import check_against_module, exports_agree
from tinyconv.frontends.pytorch.evaluation import ExportEvaluator
from tinyconv.frontends.pytorch.exported import attribute_names, user_inputs, written_placeholders
from tinyconv.frontends.pytorch.exporting import AxisNames, Export, export_module
from tinyconv.frontends.pytorch.failures import first_line
from tinyconv.frontends.pytorch.gradients import parameter_names
from tinyconv.frontends.pytorch.guards import stated_conditions
from tinyconv.frontends.pytorch.lowering import Lowered, lower
from tinyconv.frontends.pytorch.programs import ProgramTranslation
from tinyconv.frontends.pytorch.quiet import silencing_torch
from tinyconv.frontends.structure import Structure
from tinyconv.torch_internals import compile_lock, tree_leaves

CHANNEL_AXIS = 1


def from_torch(
    module: Any, *example_inputs: Any, shapes: Any = None, parameters: str = "constants"
) -> Graph:
    """Imports a module. `tc.from_torch` documents the arguments."""
    role = arguments.choice("parameters", parameters, ("constants", "inputs"))
    has_parameter_inputs = role == "inputs"
    axis_names = _read_shapes(shapes, module, example_inputs)
    grad_mode = torch.enable_grad() if has_parameter_inputs else nullcontext()
    # Exporting and Dynamo each change torch's globals, and then restore them.
    with compile_lock(), silencing_torch(), grad_mode:
        if isinstance(module, torch.nn.Module):
            graph = _import_module(module, example_inputs, axis_names, has_parameter_inputs)
        else:
            exported = _as_exported_program(module)
            names = parameter_names(exported) if has_parameter_inputs else {}
            export = Export(exported, stated_conditions(exported))
            graph = _import_export(export, axis_names, names).graph
    _warn_of_fixed_sizes(graph, axis_names)
    return graph


def _read_shapes(shapes: Any, module: Any, examples: Sequence[Any]) -> list[AxisNames]:
    """Checks `shapes=` against the examples, and returns the names of each tensor's axes."""
    if shapes is None:
        return []
    if not isinstance(module, torch.nn.Module):
        raise GraphError("shapes is for an nn.Module; an exported program has its own")
    tensors = [x for x in tree_leaves(tuple(examples)) if hasattr(x, "shape")]
    if (
        not isinstance(shapes, list | tuple)
        or len(shapes) != len(tensors)
        or not all(shape is None or arguments.is_sequence(shape) for shape in shapes)
    ):
        raise GraphError(
            f"shapes is {shapes!r}; give a list with a shape or None for each of the "
            f"{len(tensors)} tensors, such as [('n', 3, 'h', 'w')]"
        )
    axis_names: list[AxisNames] = []
    named_sizes: dict[str, int] = {}  # A name stands for one size in all of the examples.
    for shape, x in zip(shapes, tensors, strict=True):
        if shape is None:
            axis_names.append(None)
            continue
        expected = tuple(
            named_sizes.setdefault(entry, size) if isinstance(entry, str) else entry
            for entry, size in zip(shape, x.shape, strict=False)
        )
        if len(shape) != x.ndim or expected != tuple(x.shape):
            raise GraphError(f"shapes has {shape!r} for an example of shape {tuple(x.shape)}")
        axis_names.append([entry if isinstance(entry, str) else None for entry in shape])
    return axis_names


def _warn_of_fixed_sizes(graph: Graph, axis_names: Sequence[AxisNames]) -> None:
    """Warns of each named size that has become a number, but for channels, which always do."""
    for port, names in zip(graph.inputs, axis_names, strict=False):
        for axis, (name, size) in enumerate(zip(names or (), port.shape, strict=False)):
            if name and axis != CHANNEL_AXIS and isinstance(size, int):
                why = f"the module takes only {size}"
                warnings.warn(f"tinyconv: the size {name!r} is fixed, since {why}", stacklevel=4)


def _as_exported_program(source: Any) -> ExportedProgram:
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
            zipfile.ZipFile(file)  # torch logs whole tracebacks about a file that is no archive.
            file.seek(0)
            return torch.export.load(file)
    except Exception as error:
        raise GraphError(
            f"cannot read {path!r} as a file from torch.export.save: {first_line(error)}"
        ) from error


class _Imported(NamedTuple):
    graph: Graph
    written_attributes: list[str]  # the names of the buffers and parameters that a call writes


def _import_module(
    module: torch.nn.Module,
    examples: Sequence[Any],
    axis_names: Sequence[AxisNames],
    has_parameter_inputs: bool,
) -> Graph:
    """Exports a module, imports the export, and checks that the two agree."""
    names = parameter_names(module) if has_parameter_inputs else {}
    export = export_module(module, examples, axis_names, has_parameter_inputs)
    imported = None
    if export.depends_on_autograd:
        # A trace with gradients shows what `tc.grad` must know. It serves if it means the same.
        with suppress(Error), torch.inference_mode(False), torch.enable_grad():
            with_gradients = export_module(
                module, examples, axis_names, has_parameter_inputs, needs_gradients=True
            )
            if exports_agree(export, with_gradients):
                imported = _import_export(with_gradients, axis_names, names)
        export.gradient_obstacles.append("it runs differently when gradients are needed")
    if imported is None:
        imported = _import_export(export, axis_names, names)
    check_against_module(module, export, imported.written_attributes, any(axis_names))
    return imported.graph


def _import_export(
    export: Export, axis_names: Sequence[AxisNames], input_names: Mapping[str, str]
) -> _Imported:
    """Lowers an exported program and translates it.

    `input_names` has the parameters that become inputs, each with that input's name.
    """
    program = lower(export, any(axis_names), input_names)
    translation = ProgramTranslation(program, {})

    def build(fixed_sizes: dict[str, int]) -> Graph:
        nonlocal translation  # The last one is needed afterwards.
        translation = ProgramTranslation(program, fixed_sizes)
        return translation.build(axis_names)

    graph = build_until_sizes_settle(build)
    graph.origin = _origin(program, translation)
    graph.structure = _structure(next(path for path in program.paths() if not path.fork))
    obstacles = (why for path in export.paths() for why in path.gradient_obstacles)
    graph.against_gradients = next(obstacles, "")
    names, written = attribute_names(program.exported), written_placeholders(program.exported)
    return _Imported(graph, [name for node, name in names.items() if node in written])


def _origin(program: Lowered, translation: ProgramTranslation) -> Origin:
    """Returns the reference by which `tc.compare` judges the graph's outputs and inner values."""
    evaluator = ExportEvaluator(program, translation.graph.network)
    nodes: dict[str, Node] = {}  # for each value of the graph, the first node that it stands for
    for node, value in reversed(translation.results.items()):
        if type(value) is Value and node.graph is program.exported.graph:
            nodes[value.name] = node

    def trace(tensors: Sequence[Any]) -> dict[str, Any]:
        values = evaluator.evaluate(list(nodes.values()), tensors, "float64")
        return dict(zip(nodes, values, strict=True))

    return Origin("the exported torch program", evaluator.outputs, True, trace)


def _structure(program: Lowered) -> Structure:
    """Returns the containers in which the module takes its arguments and gives its results."""
    leaves = enumerate(user_inputs(program.exported))
    fixed = {leaf: program.known[node] for leaf, node in leaves if node in program.known}
    takes, returns = (spec.unflatten(range(spec.num_leaves)) for spec in program.exported.call_spec)
    return Structure(takes, returns, fixed)
