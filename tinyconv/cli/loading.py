"""Reads the model and the input files that a command line names."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tinyconv as tc
from tinyconv.archive import Archive
from tinyconv.cli.naming import assign, by_name, split_name
from tinyconv.compiler.shape_function import ShapeFunction
from tinyconv.frontends import onnx_importer
from tinyconv.ir.arrays import real_array
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import Symbol
from tinyconv.program.loading import has_code

ZIP_MAGIC = b"PK"  # the first bytes of an .npz file
SAVED = ".tinyconv"


def load(options: Namespace) -> tuple[tc.Graph, dict[str, Array]]:
    """Returns the model's graph, and the arrays given for its inputs, by name: all or none.

    The arrays' shapes fix any dynamic sizes, unless --shape or --typical keeps those dynamic.
    It records the files that it read as `options.array_files`.
    """
    path = options.model
    path.stat()  # A missing file should be reported without waiting for torch to load.
    if path.suffix.lower() == ".pt2":
        graph, arrays = _load_exported(options)
    elif path.suffix.lower() == ".onnx":
        graph, arrays = _load_onnx(options)
    elif path.suffix.lower() == SAVED:
        graph, arrays = _load_saved(options)
    else:
        raise tc.UnsupportedError(
            f"{str(path)!r} is neither an .onnx file, a .pt2 file from torch.export.save, "
            f"nor a {SAVED} file"
        )
    if arrays or options.command == "run":
        for port in graph.inputs:
            if port.name not in arrays:
                raise tc.InputError(f"the input {port.name!r} is missing; give {port.name}=X.npy")
    return graph, arrays


def _load_onnx(options: Namespace) -> tuple[tc.Graph, dict[str, Array]]:
    names = onnx_importer().input_names(options.model, options.starts, options.ends)
    arrays = _load_inputs(options, names)
    shapes = _input_shapes(options, names, arrays)
    return tc.from_onnx(options.model, shapes, inputs=options.starts, outputs=options.ends), arrays


def holds_program(path: Path) -> bool:
    """Tells whether a model's file has machine code."""
    return path.suffix.lower() == SAVED and has_code(Archive(path))


def _refuse_cuts(options: Namespace) -> None:
    if options.starts or options.ends:
        raise tc.UnsupportedError("--from and --to cut only ONNX models")


def _load_saved(options: Namespace) -> tuple[tc.Graph, dict[str, Array]]:
    """Reads a saved graph. Its sizes stay dynamic, as in its code, unless --shape fixes them."""
    _refuse_cuts(options)
    graph = tc.load_graph(options.model)
    names = [port.name for port in graph.inputs]
    return _with_shapes(graph, _input_shapes(options, names, {})), _load_inputs(options, names)


def _load_exported(options: Namespace) -> tuple[tc.Graph, dict[str, Array]]:
    _refuse_cuts(options)
    graph = tc.from_torch(options.model)
    names = [port.name for port in graph.inputs]
    arrays = _load_inputs(options, names)
    # A port's `shape` spells a dynamic size as text, and so differs from its `sizes`.
    dynamic = {port.name for port in graph.inputs if port.shape != port.sizes}
    for_dynamic = {name: array for name, array in arrays.items() if name in dynamic}
    return _with_shapes(graph, _input_shapes(options, names, for_dynamic)), arrays


def _input_shapes(
    options: Namespace, names: Sequence[str], arrays: Mapping[str, Array]
) -> dict[str, tuple[int | str, ...]]:
    """Returns the shapes that --shape gives, and otherwise those of the arrays."""
    shapes: dict[str, tuple[int | str, ...]] = {}
    if not options.typical:
        shapes = {name: array.shape for name, array in arrays.items()}
    for name, text in by_name("shape", options.shape, names).items():
        shapes[name] = _parse_shape(text)
    return shapes


def _parse_shape(text: str) -> tuple[int | str, ...]:
    """Reads a shape such as 1,3,224,224, 1x3x224x224 or n,3,h,w."""
    # A size's name can hold an x, so an x separates sizes only if there is no comma.
    separator = r"\s*,\s*" if "," in text else r"\s*[xX\N{MULTIPLICATION SIGN}]\s*|\s+"
    sizes = re.split(separator, text.strip("()[] ,"))
    if not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise tc.InputError(f"the shape {text!r} is not like 1,3,224,224, 1x3x224x224 or n,3,h,w")
    return tuple(int(size) if size.isdecimal() else size for size in sizes)


def _with_shapes(graph: tc.Graph, shapes: Mapping[str, Sequence[int | str]]) -> tc.Graph:
    """Fixes or renames an exported program's dynamic sizes, so that its inputs get these shapes."""
    replacements: dict[str, Any] = {}  # a number or a new name, for each dynamic size
    for port in graph.inputs:
        if port.name not in shapes:
            continue
        requested = tuple(shapes[port.name])
        for old, new in zip(port.shape, requested, strict=False):
            if isinstance(old, str):
                replacements.setdefault(old, new)
        reachable = tuple(replacements.get(s, s) if isinstance(s, str) else s for s in port.shape)
        if reachable != requested:
            raise tc.InputError(
                f"{port.name!r} was exported with the shape {port.shape}; "
                "export it again for another"
            )
    fixed = {old: new for old, new in replacements.items() if not isinstance(new, str)}
    renamed = {old: Symbol(new).size for old, new in replacements.items() if isinstance(new, str)}
    if fixed:
        shape_function = ShapeFunction(graph)
        shape_function.check(shape_function.typical | fixed)
    return graph.at(fixed | renamed)


def _load_inputs(options: Namespace, names: Sequence[str]) -> dict[str, Array]:
    files = [split_name("input", item, names) for item in options.arrays + options.input]
    options.array_files = [path for _, path in files]
    inputs = [pair for name, path in files for pair in _inputs_in(path, name, names)]
    return assign("input", inputs, names)


def _inputs_in(path: str, name: str | None, names: Sequence[str]) -> list[tuple[str | None, Array]]:
    """Picks the inputs out of a file, which the user may have given for the one called `name`.

    An array is paired with None if neither `name` nor its key says which input it is.
    """
    arrays = _read_arrays(path)
    sought = names if name is None else [name]
    if keys := [key for key in sought if key in arrays]:
        return [(key, arrays[key]) for key in keys]
    # These are the keys that `np.savez` gives to arrays without a name.
    is_positional = list(arrays) == [f"arr_{n}" for n in range(len(arrays))]
    if len(arrays) == 1 or (arrays and is_positional and name is None):
        return [(name, array) for array in arrays.values()]
    raise tc.InputError(
        f"{path!r} has the keys {list(arrays)}, and none of {', '.join(map(repr, sought))}"
    )


def _read_arrays(path: str) -> dict[str, Array]:
    """Reads the arrays of an .npz file by key, or the one of an .npy file under the key ""."""
    try:
        with open(path, "rb") as file:
            if not file.peek(len(ZIP_MAGIC)).startswith(ZIP_MAGIC):
                return {"": np.lib.format.read_array(file)}
            with np.load(file) as archive:
                return {key: real_array(array) for key, array in archive.items()}
    except OSError:
        raise
    except Exception as error:  # A header is Python text, and can ask for any amount of memory.
        problem = f"{path!r} is not a whole .npy or .npz file of numbers: {error}"
        raise tc.InputError(problem) from None
