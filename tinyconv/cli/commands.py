"""One function for each command. Its docstring is the help, and its result the exit status.

All but `opt` take the parsed options, the model's graph, and its inputs in order. The list of
inputs is empty if the user gave none.
"""

from __future__ import annotations

import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console

import tinyconv as tc
from tinyconv.cli.destinations import check_destinations
from tinyconv.cli.loading import holds_program
from tinyconv.cli.naming import by_name
from tinyconv.cli.options import (
    asks_for_other_code,
    compile_options,
    load_pass,
    size_hints,
    target_options,
)
from tinyconv.cli.progress import show_progress
from tinyconv.compiler.options import Options
from tinyconv.files import replacing
from tinyconv.ir.evaluate import Array
from tinyconv.ir.target import Cpu
from tinyconv.ir.text.listing import Listing
from tinyconv.ir.text.values import format_name
from tinyconv.tools.display.listings import stage_files
from tinyconv.tools.transforms.opt import transform_text

MISMATCH = 1  # the exit status of `compare` when the results differ
BENCH_SECONDS = 1.0
LEAST_BENCH_CALLS = 5


def _compile(options: Namespace, graph: tc.Graph) -> tc.Program:
    with show_progress("compiling"):
        if holds_program(options.model) and not asks_for_other_code(options):
            return tc.load(options.model)
        return tc.compile(graph, **compile_options(options))


def _show(result: object) -> None:
    """Prints in colour and to the width of a terminal, and elsewhere as plain, uncut lines."""
    if sys.stdout.isatty():
        Console().print(result, soft_wrap=isinstance(result, Listing))
    else:
        print(result)


def _save(results: Sequence[tuple[str, Array, str]]) -> None:
    """Writes each (name, array, path) as an .npy file: all of them, or none."""
    with replacing(*(path for _, _, path in results)) as files:
        for file, (_, array, _) in zip(files, results, strict=True):
            np.save(file, array)
    for name, array, path in results:
        print(f"{format_name(name)}: {array.dtype}{list(array.shape)} -> {path}")


def run(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Run the model on .npy or .npz files, and write its results as .npy files."""
    names = [port.name for port in graph.outputs]
    files = by_name("output", options.output, names)
    check_destinations(options, files.values())
    program = _compile(options, graph)
    results = zip(names, program.run_in_order(arrays, program.next_key()), strict=True)
    _save([(name, result, files[name]) for name, result in results if name in files])
    return 0


def compare(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Compare the compiled model with its reference; if they differ, say where and exit with 1."""
    program = _compile(options, graph)
    with show_progress("running the reference"):
        result = tc.compare(program, *arrays)
    _show(result)
    return 0 if result.ok else MISMATCH


def dump(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Print the IR as it stands after a pass, or what a pass changed, or write every stage."""
    if options.folder:
        program = _compile(options, graph)
        check_destinations(options, stage_files(program, Path(options.folder)).values())
        print(*program.dump_all(options.folder, options.kernel), sep="\n")
    elif options.diff:
        _show(_compile(options, graph).diff(options.diff, options.kernel))
    elif options.stage == "graph" and options.kernel is None and not options.legend:
        _show(Listing.of(str(graph), "python"))  # This works even if compiling would not.
    else:
        _show(_compile(options, graph).dump(options.stage, options.kernel, options.legend))
    return 0


def opt(options: Namespace) -> int:
    """Read a graph or loops as text, run some passes, and print the result."""
    source = sys.stdin.buffer.read() if options.file == "-" else Path(options.file).read_bytes()
    names = filter(None, map(str.strip, options.passes.split(",")))
    passes = [load_pass(name) if ":" in name else name for name in names]
    target = Options(**target_options(options))
    text = transform_text(source.decode(errors="replace"), passes, target)
    _show(Listing.of(text, "python"))
    return 0


def tune(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Time other algorithms and tilings on this machine, and write those that are faster."""
    Path(options.output).parent.stat()  # Report a missing folder before the long wait.
    check_destinations(options, [options.output])
    choices = tc.tune(graph, options.seconds, **compile_options(options))
    choices.save(options.output)
    print(choices)
    return 0


def value(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Print or save one intermediate value, by the name that dumps give it."""
    if options.output:
        check_destinations(options, [options.output])
    array = _compile(options, graph).intermediate(options.name, *arrays, stage=options.stage)
    if options.output:
        _save([(options.name, array, options.output)])
    else:
        print(f"{format_name(options.name)}: {array.dtype}{list(array.shape)}\n{array}")
    return 0


def summary(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """List each layer's shape, parameters, multiply-adds, bytes and receptive field."""
    _show(tc.summary(graph, size_hints(options)))
    return 0


def profile(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Time each kernel and each pass, and explain each choice of algorithm."""
    program = _compile(options, graph)
    with show_progress("timing"):
        result = program.profile(*arrays)
    _show(result)
    return 0


def report(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Write an HTML page with the model's correctness, profile, memory, passes and code."""
    check_destinations(options, [options.output])
    program = _compile(options, graph)
    with show_progress("writing the report"):
        print(program.report(options.output, *arrays))
    return 0


def compile(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Write a file with the graph and its machine code, from which tc.load starts at once."""
    Path(options.output).parent.stat()  # Report a missing folder before the long wait.
    check_destinations(options, [options.output])
    program = _compile(options, graph)
    with show_progress("saving"):
        program.save(options.output, options.archs[1:])
    print(options.output)
    return 0


def export(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Write an object file with the weights, and a header, to link into a C program."""
    files = [Path(options.output, options.name + suffix) for suffix in (".o", ".h")]
    check_destinations(options, files)
    program = _compile(options, graph)
    with show_progress("exporting"):
        exported = program if options.stream is None else program.stream(options.stream or None)
        print(*exported.export(options.output, options.name), sep="\n")
    return 0


def bench(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Time compiling the model and calling it."""
    start = time.perf_counter()
    program = _compile(options, graph)
    target = program.target
    where = f"{target.threads} threads" if isinstance(target, Cpu) else f"sm_{target.capability}"
    print(f"compiled in {time.perf_counter() - start:.1f} s for {where}")
    arrays = program.sample_inputs(arrays)
    milliseconds: list[float] = []
    with show_progress("timing"):
        program.run_in_order(arrays)  # The first call pays for page faults.
        end = time.perf_counter() + BENCH_SECONDS
        while len(milliseconds) < LEAST_BENCH_CALLS or time.perf_counter() < end:
            start = time.perf_counter()
            program.run_in_order(arrays)
            milliseconds.append((time.perf_counter() - start) * 1e3)
    print(
        f"median {statistics.median(milliseconds):.3g} ms, fastest {min(milliseconds):.3g} ms, "
        f"over {len(milliseconds)} calls"
    )
    return 0
