"""Turns the options that all commands share into a graph, its inputs and a program."""

from __future__ import annotations

import argparse
import pkgutil
import re
import runpy
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import tinyconv as tc
from tinyconv.compiler.progress import CLEAR
from tinyconv.compiler.shape_function import ShapeFunction
from tinyconv.frontends import onnx_importer
from tinyconv.frontends.arguments import precision, real_array
from tinyconv.ir.evaluate import Array
from tinyconv.ir.sizes import Symbol

T = TypeVar("T")
PROGRESS_SECONDS = 3.0


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Says what is going on, now and then, if it takes long."""
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            line = f"{activity}... {time.monotonic() - start:.0f} s"
            print(CLEAR * sys.stderr.isatty() + line, file=sys.stderr, flush=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _split_name(what: str, item: str, names: Sequence[str]) -> tuple[str | None, str]:
    """Splits an item of the form [NAME=]TEXT."""
    name = max((name for name in names if item.startswith(f"{name}=")), key=len, default=None)
    if name is None and "=" in item and not Path(item).exists():
        raise tc.InputError(f"{what} {item!r} names none of {', '.join(map(repr, names))}")
    return name, item if name is None else item[len(name) + 1 :]


def by_name(what: str, items: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Assign items of the form [NAME=]TEXT to `names`; those without a name go in order."""
    return _assigned(what, [_split_name(what, item, names) for item in items], names)


def _assigned(
    what: str, items: Sequence[tuple[str | None, T]], names: Sequence[str]
) -> dict[str, T]:
    named, unnamed = {}, []
    for name, item in items:
        if name is None:
            unnamed.append(item)
        elif name in named:
            raise tc.InputError(f"the {what} {name!r} is given twice")
        else:
            named[name] = item
    free = [name for name in names if name not in named]
    if unnamed and len(unnamed) != len(free):
        raise tc.InputError(
            f"got {len(items)} {what}s for {', '.join(map(repr, names))}; write NAME= before each"
        )
    return named | dict(zip(free, unnamed, strict=False))


def _shape(text: str) -> tuple[int | str, ...]:
    """An x separates sizes only where nothing else does, since a name can hold one."""
    separator = r"\s*,\s*" if "," in text else r"\s*[xX\N{MULTIPLICATION SIGN}]\s*|\s+"
    sizes = re.split(separator, text.strip("()[] ,"))
    if not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise tc.InputError(f"the shape {text!r} is not like 1,3,224,224, 1x3x224x224 or n,3,h,w")
    return tuple(int(size) if size.isdecimal() else size for size in sizes)


def typical_sizes(options: argparse.Namespace) -> dict[str, int]:
    pairs = [item.rpartition("=") for text in options.typical for item in text.split(",")]
    if not all(name.strip() and size.strip().isdecimal() for name, _, size in pairs):
        raise tc.InputError(f"--typical is {','.join(options.typical)!r}; write it as h=512,w=512")
    return {name.strip(): int(size) for name, _, size in pairs}


def _reshaped(graph: tc.Graph, shapes: Mapping[str, Sequence[int | str]]) -> tc.Graph:
    """An exported program, with its open sizes fixed or renamed."""
    sizes: dict[str, Any] = {}
    for port in (port for port in graph.inputs if port.name in shapes):
        wanted = tuple(shapes[port.name])
        pairs = zip(port.shape, wanted, strict=False)
        found = (sizes.setdefault(old, new) if isinstance(old, str) else old for old, new in pairs)
        if (tuple(found), len(port.shape)) != (wanted, len(wanted)):
            raise tc.InputError(
                f"{port.name!r} was exported with the shape {port.shape}; "
                "export it again for another"
            )
    if numbers := {name: size for name, size in sizes.items() if not isinstance(size, str)}:
        ShapeFunction(graph).check(ShapeFunction(graph).typical | numbers)
    return graph.at(
        {name: Symbol(n).size if isinstance(n, str) else n for name, n in sizes.items()}
    )


def _read_arrays(path: str) -> dict[str, Array]:
    """Reads the arrays of an .npz file by key, or the one of an .npy file."""
    try:
        with open(path, "rb") as file:
            if not file.peek(2).startswith(b"PK"):
                return {"": np.lib.format.read_array(file)}
            with np.load(file) as archive:
                return {key: real_array(array) for key, array in archive.items()}
    except OSError:
        raise
    except Exception as error:  # a header is Python text, and can ask for any amount of memory
        problem = f"{path!r} is not a whole .npy or .npz file of numbers: {error}"
        raise tc.InputError(problem) from None


def _inputs_in(path: str, name: str | None, names: Sequence[str]) -> list[tuple[str | None, Array]]:
    """Picks the inputs out of a file. Those that neither `name` nor a key names go in order."""
    arrays = _read_arrays(path)
    if keys := [key for key in (names if name is None else [name]) if key in arrays]:
        return [(key, arrays[key]) for key in keys]
    is_positional = list(arrays) == [f"arr_{n}" for n in range(len(arrays))]  # as `savez` keys them
    if len(arrays) == 1 or (arrays and is_positional and name is None):
        return [(name, array) for array in arrays.values()]
    wanted = ", ".join(map(repr, names if name is None else [name]))
    raise tc.InputError(f"{path!r} has the keys {list(arrays)}, and none of {wanted}")


def load(options: argparse.Namespace) -> tuple[tc.Graph, dict[str, Array]]:
    """The graph, and the arrays given for its inputs, which settle any open sizes that
    neither --shape nor --typical keeps open.
    """
    path, graph = options.model, None
    path.stat()  # a missing file should not have to wait for torch to load
    if path.suffix.lower() == ".pt2":
        if options.starts or options.ends:
            raise tc.UnsupportedError("--from and --to cut only ONNX models")
        graph = tc.from_torch(path)
        names = [port.name for port in graph.inputs]
    elif path.suffix.lower() == ".onnx":
        names = onnx_importer().input_names(path, options.starts, options.ends)
    else:
        raise tc.UnsupportedError(
            f"{str(path)!r} is neither an .onnx file nor a .pt2 file from torch.export.save"
        )

    files = [_split_name("input", item, names) for item in options.arrays + options.input]
    options.array_files = [file for _, file in files]
    given = [pair for name, file in files for pair in _inputs_in(file, name, names)]
    arrays = _assigned("input", given, names)
    shapes = {name: _shape(text) for name, text in by_name("shape", options.shape, names).items()}
    if graph is None:
        shapes = {name: x.shape for name, x in arrays.items() if not options.typical} | shapes
        graph = tc.from_onnx(path, shapes, inputs=options.starts, outputs=options.ends)
    else:
        open_ones = (port.name for port in graph.inputs if port.shape != port.sizes)
        settled = {name: arrays[name].shape for name in open_ones if name in arrays}
        graph = _reshaped(graph, ({} if options.typical else settled) | shapes)
    for port in graph.inputs:
        if port.name not in arrays and (arrays or options.command == "run"):
            raise tc.InputError(f"the input {port.name!r} is missing; give {port.name}=X.npy")
    return graph, arrays


def user_pass(text: str) -> Any:
    source, _, name = text.rpartition(":")
    try:
        return (
            runpy.run_path(source)[name] if source.endswith(".py") else pkgutil.resolve_name(text)
        )
    except (ImportError, AttributeError, KeyError, ValueError, SyntaxError) as error:
        raise tc.InputError(
            f"cannot load the pass {text!r} ({type(error).__name__}: {error}); "
            "write FILE.py:FUNCTION or MODULE:FUNCTION"
        ) from None


def _algorithm(text: str) -> tuple[str, str]:
    layer, _, algorithm = text.rpartition("=")
    if not layer:
        raise tc.InputError(f"--algorithm is {text!r}; write LAYER=ALGORITHM")
    return layer, algorithm


def target_options(options: argparse.Namespace) -> dict[str, Any]:
    names = ("target", "emulate", "arch", "threads", "layout")
    more = {"winograd": not options.no_winograd, "precision": precision(options.precision)}
    return {name: getattr(options, name) for name in names} | more


def compile_options(options: argparse.Namespace) -> dict[str, Any]:
    own = {
        "typical": typical_sizes(options),
        "algorithms": dict(map(_algorithm, options.algorithms)),
        "passes": list(map(user_pass, options.passes)),
    }
    return target_options(options) | own | ({"choices": options.choices} if options.choices else {})


def compiled(options: argparse.Namespace, graph: tc.Graph) -> tc.Program:
    with progress("compiling"):
        return tc.compile(graph, **compile_options(options))
