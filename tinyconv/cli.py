"""The `tinyconv` command: run, compare, dump or time an .onnx or .pt2 file."""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import tinyconv as tc
from tinyconv.frontends import onnx_importer
from tinyconv.ir.evaluate import Array
from tinyconv.ir.target import Cpu

MISMATCH, FAILURE = 1, 2
PROGRESS_SECONDS = 3.0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(FAILURE, f"tinyconv: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    common = _Parser(add_help=False)
    add = common.add_argument
    add("model", type=Path, help="an .onnx file, or a .pt2 file from torch.export.save")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]1,3,224,224",
        help="an input's shape; 1x3x224x224 works too",
    )
    add(
        "--from",
        action="append",
        dest="starts",
        metavar="TENSOR",
        help="cut an ONNX model: start at this tensor",
    )
    add(
        "--to",
        action="append",
        dest="ends",
        metavar="TENSOR",
        help="cut an ONNX model: end at this tensor",
    )
    add("--target", default="cpu", help="cpu or cuda")
    add("--emulate", action="store_true", help="run the CUDA C on the host, with no GPU")
    add("--threads", type=int, help="default: every core that this process may use")
    add("--layout", default="auto", help="of intermediate values: auto, NCHW or NHWC")
    add("--arch", help="such as x86-64-v3, aarch64 or sm_90; default: this processor")
    add("--no-winograd", action="store_true", help="sum exactly the products of the definition")

    parser = _Parser(prog="tinyconv", description="Compile a convolutional network.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, action in (("run", _run), ("compare", _compare), ("dump", _dump), ("bench", _bench)):
        command = commands.add_parser(
            name, parents=[common], help=action.__doc__, description=action.__doc__
        )
        command.set_defaults(action=action, arrays=[], input=[])
        if name == "dump":
            command.add_argument(
                "--stage", default="loops", help="a pass, or graph, loops, llvm, asm or cuda"
            )
            continue
        command.add_argument(
            "arrays",
            nargs="*",
            metavar="[NAME=]X.npy",
            help="an input; random if none is given, except for run",
        )
        command.add_argument(
            "-i", "--input", action="append", metavar="[NAME=]X.npy", help="the same"
        )
        if name == "run":
            command.add_argument(
                "-o",
                "--output",
                action="append",
                required=True,
                metavar="[NAME=]Y.npy",
                help="one for each output",
            )
    return parser


@contextmanager
def _progress(activity: str) -> Iterator[None]:
    """Says what is going on, now and then, if it takes long."""
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            print(f"{activity}... {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _by_name(what: str, items: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Assign items of the form [NAME=]TEXT to `names`; those without a name go in order."""
    named, unnamed = {}, []
    for item in items:
        name = max((name for name in names if item.startswith(f"{name}=")), key=len, default=None)
        if name is not None:
            named[name] = item[len(name) + 1 :]
        elif "=" in item and not Path(item).exists():
            raise tc.InputError(f"{what} {item!r} names none of {', '.join(map(repr, names))}")
        else:
            unnamed.append(item)
    free = [name for name in names if name not in named]
    if unnamed and len(unnamed) != len(free):
        raise tc.InputError(
            f"got {len(items)} {what}s for {', '.join(map(repr, names))}; write NAME= before each"
        )
    return named | dict(zip(free, unnamed, strict=False))


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*|\s+", text.strip("()[] ,"))
    if not all(size.isdecimal() for size in sizes):
        raise tc.InputError(f"the shape {text!r} is not like 1,3,224,224 or 1x3x224x224")
    return tuple(map(int, sizes))


def _read_array(path: str) -> Array:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file)
    except (ValueError, EOFError) as error:
        raise tc.InputError(f"{path!r} is not a whole .npy file of numbers: {error}") from None


def _load(options: argparse.Namespace) -> tuple[tc.Graph, dict[str, Array]]:
    """The graph, and the arrays given for its inputs, which also settle any open shapes."""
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

    files = _by_name("input", options.arrays + options.input, names)
    arrays = {name: _read_array(file) for name, file in files.items()}
    shapes = {name: _shape(text) for name, text in _by_name("shape", options.shape, names).items()}
    if graph is None:
        shapes = {name: array.shape for name, array in arrays.items()} | shapes
        graph = tc.from_onnx(path, shapes, inputs=options.starts, outputs=options.ends)
    for port in graph.inputs:
        if shapes.get(port.name, port.shape) != port.shape:
            raise tc.InputError(
                f"{port.name!r} was exported with the shape {port.shape}; "
                "export it again for another"
            )
        if port.name not in arrays and (arrays or options.command == "run"):
            raise tc.InputError(f"the input {port.name!r} is missing; give {port.name}=X.npy")
    return graph, arrays


def _compile(options: argparse.Namespace, graph: tc.Graph) -> tc.Program:
    with _progress("compiling"):
        names = ("target", "emulate", "arch", "threads", "layout")
        settings = {name: getattr(options, name) for name in names}
        return tc.compile(graph, **settings, winograd=not options.no_winograd)


def _run(options: argparse.Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Run the model on .npy files, and write its results as .npy files."""
    names = [port.name for port in graph.outputs]
    files = _by_name("output", options.output, names)
    for name, result in zip(names, _compile(options, graph).run_flat(*arrays), strict=True):
        if name in files:
            with open(files[name], "wb") as file:
                np.save(file, result)
            print(f"{name}: {result.dtype}{list(result.shape)} -> {files[name]}")
    return 0


def _compare(options: argparse.Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Compare the compiled model with its reference; exit with 1 if they differ."""
    program = _compile(options, graph)
    with _progress("running the reference"):
        print(result := tc.compare(program, *arrays))
    return 0 if result.ok else MISMATCH


def _dump(options: argparse.Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Print the IR as it stands after a pass."""
    print(graph if options.stage == "graph" else _compile(options, graph).dump(options.stage))
    return 0


def _bench(options: argparse.Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Time compiling the model and calling it."""
    start, rng = time.perf_counter(), np.random.default_rng(0)
    program = _compile(options, graph)
    target = program.target
    where = f"{target.threads} threads" if isinstance(target, Cpu) else f"sm_{target.capability}"
    print(f"compiled in {time.perf_counter() - start:.1f} s for {where}")
    arrays = arrays or [rng.normal(size=port.shape).astype(port.dtype) for port in graph.inputs]
    times: list[float] = []
    with _progress("timing"):
        program.run_flat(*arrays)
        end = time.perf_counter() + 1
        while len(times) < 5 or time.perf_counter() < end:
            start = time.perf_counter()
            program.run_flat(*arrays)
            times.append((time.perf_counter() - start) * 1e3)
    print(
        f"median {statistics.median(times):.3g} ms, fastest {min(times):.3g} ms, "
        f"over {len(times)} calls"
    )
    return 0


def main(argv: Sequence[str] | None = None) -> Any:
    parser = _parser()
    # argparse leaves over any positional argument that follows an option.
    options, rest = parser.parse_known_args(argv)
    if any(item.startswith("-") for item in rest) or (rest and options.command == "dump"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.arrays += rest
    try:
        with _progress(f"reading {options.model.name}"):
            graph, arrays = _load(options)
        return options.action(options, graph, [arrays[p.name] for p in graph.inputs if arrays])
    except BrokenPipeError:
        sys.stdout = None  # whoever was reading has seen enough; there is nothing to flush
        return 0
    except (tc.Error, OSError) as error:
        print("tinyconv: error:", *str(error).split(), file=sys.stderr)
        return FAILURE
    except KeyboardInterrupt:
        return 130
