"""One function for each command. Its docstring is the help, and its result the exit status."""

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
from tinyconv.cli.loading import (
    by_name,
    compile_options,
    compiled,
    progress,
    target_options,
    typical_sizes,
    user_pass,
)
from tinyconv.compiler.options import Options
from tinyconv.files import replacing
from tinyconv.ir.evaluate import Array
from tinyconv.ir.target import Cpu
from tinyconv.ir.text.printing import format_name
from tinyconv.tools.display.listings import stage_files
from tinyconv.tools.display.results import Listing
from tinyconv.tools.transforms.rewriting import run_on_text

MISMATCH = 1


def _show(result: object) -> None:
    """In colour and to the terminal's width, or else as plain lines that are never cut."""
    if sys.stdout.isatty():
        Console().print(result, soft_wrap=isinstance(result, Listing))
    else:
        print(result)


def _save(results: Sequence[tuple[str, Array, str]]) -> None:
    """Writes each named array to its path: all of them, or none."""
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
    results = zip(names, compiled(options, graph).run_in_order(arrays), strict=True)
    _save([(name, result, files[name]) for name, result in results if name in files])
    return 0


def compare(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Compare the compiled model with its reference; if they differ, say where and exit with 1."""
    program = compiled(options, graph)
    with progress("running the reference"):
        result = tc.compare(program, *arrays)
    _show(result)
    return 0 if result.ok else MISMATCH


def dump(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Print the IR as it stands after a pass, or what a pass changed, or write every stage."""
    if options.folder:
        program = compiled(options, graph)
        check_destinations(options, stage_files(program, Path(options.folder)).values())
        print(*program.dump_all(options.folder, options.kernel), sep="\n")
    elif options.diff:
        _show(compiled(options, graph).diff(options.diff, options.kernel))
    elif options.stage == "graph" and options.kernel is None and not options.legend:
        _show(Listing.of(str(graph), "python"))  # this works even if compiling would not
    else:
        _show(compiled(options, graph).dump(options.stage, options.kernel, options.legend))
    return 0


def opt(options: Namespace) -> int:
    """Read a graph or loops as text, run some passes, and print the result."""
    source = sys.stdin.buffer.read() if options.file == "-" else Path(options.file).read_bytes()
    names = filter(None, map(str.strip, options.passes.split(",")))
    passes = [user_pass(name) if ":" in name else name for name in names]
    text = run_on_text(source.decode(errors="replace"), passes, Options(**target_options(options)))
    _show(Listing.of(text, "python"))
    return 0


def tune(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Time other algorithms and tilings on this machine, and write those that are faster."""
    Path(options.output).parent.stat()  # before the wait, not after it
    check_destinations(options, [options.output])
    choices = tc.tune(graph, options.seconds, **compile_options(options))
    choices.save(options.output)
    print(choices)
    return 0


def value(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Print or save one intermediate value, by the name that dumps give it."""
    if options.output:
        check_destinations(options, [options.output])
    array = compiled(options, graph).intermediate(options.name, *arrays, stage=options.stage)
    if options.output:
        _save([(options.name, array, options.output)])
    else:
        print(f"{format_name(options.name)}: {array.dtype}{list(array.shape)}\n{array}")
    return 0


def summary(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """List each layer's shape, parameters, multiply-adds, bytes and receptive field."""
    _show(tc.summary(graph, typical_sizes(options)))
    return 0


def profile(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Time each kernel and each pass, and explain each choice of algorithm."""
    program = compiled(options, graph)
    with progress("timing"):
        result = program.profile(*arrays)
    _show(result)
    return 0


def report(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Write an HTML page with the model's correctness, profile, memory, passes and code."""
    check_destinations(options, [options.output])
    program = compiled(options, graph)
    with progress("writing the report"):
        print(program.report(options.output, *arrays))
    return 0


def export(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Write an object file with the weights, and a header, to link into a C program."""
    check_destinations(options, (Path(options.output, f"{options.name}.{kind}") for kind in "oh"))
    program = compiled(options, graph)
    with progress("exporting"):
        exported = program if options.stream is None else program.stream(options.stream or None)
        print(*exported.export(options.output, options.name), sep="\n")
    return 0


def bench(options: Namespace, graph: tc.Graph, arrays: list[Array]) -> int:
    """Time compiling the model and calling it."""
    start = time.perf_counter()
    program = compiled(options, graph)
    target = program.target
    where = f"{target.threads} threads" if isinstance(target, Cpu) else f"sm_{target.capability}"
    print(f"compiled in {time.perf_counter() - start:.1f} s for {where}")
    arrays = program.sample_inputs(arrays)
    times: list[float] = []
    with progress("timing"):
        program.run_in_order(arrays)
        end = time.perf_counter() + 1
        while len(times) < 5 or time.perf_counter() < end:
            start = time.perf_counter()
            program.run_in_order(arrays)
            times.append((time.perf_counter() - start) * 1e3)
    print(
        f"median {statistics.median(times):.3g} ms, fastest {min(times):.3g} ms, "
        f"over {len(times)} calls"
    )
    return 0
