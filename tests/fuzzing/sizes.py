"""Holds one program with dynamic sizes against eager torch: at several sizes, and as a stream.

Every program has its bounds checks on.
"""

import random
from dataclasses import replace
from functools import lru_cache

import torch

import tinyconv as tc
from tests.fuzzing.routes import assert_values, unless_random
from tests.fuzzing.signals import draw_signal
from tests.helpers import export_onnx, saved_and_loaded

CUDA = {"target": "cuda", "emulate": not torch.cuda.is_available()}


def dynamic_axes(case, rng):
    names = ["n", None, *"dhw"[5 - len(case.shape) :]]
    chosen = [name if rng.random() < 0.75 else None for name in names]
    chosen[-1] = "w" if not any(chosen[2:]) else chosen[-1]
    return tuple(name or size for name, size in zip(chosen, case.shape, strict=True))


def other_shapes(case, pattern, rng, count):
    def other(name, size):
        if not isinstance(name, str):
            return size
        if name == "n":
            return rng.choice([1, 1, 2, 3, 5])
        return rng.choice(
            [size, size + 1, size + 4, rng.randint(1, size), rng.randint(1, 3 * size)]
        )

    return [tuple(map(other, pattern, case.shape)) for _ in range(count)]


def wanted_at(case, shape):
    """The inputs, and torch's results or None."""
    case = replace(case, shape=shape, formats=["contiguous"] * 2)
    try:
        # With AVX-512, oneDNN gets some strided convolutions wrong whose result is 1 wide.
        with torch.backends.mkldnn.flags(enabled=False):
            return case.inputs(1), case.module()(*case.inputs(1))
    except (RuntimeError, ValueError, IndexError):
        return case.inputs(1), None


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def compile_dynamic(graph, case, pattern, rng, **options):
    """Often planned for sizes that are far from any call's."""
    typical = {name: rng.choice([1, 2, 7, 40]) for name in pattern if isinstance(name, str)}
    used = {size for port in graph.inputs for size in port.shape}
    typical = {name: n for name, n in typical.items() if name in used and rng.random() < 0.4}
    if rng.random() < 0.3:  # so that the plan has fused tiles, hints and many tasks
        side = rng.choice([1, 2]) * {3: 3000, 4: 70, 5: 20}[len(pattern)]
        typical |= {name: side for name in pattern[2:] if isinstance(name, str) and name in used}
    layout = rng.choice(["auto", "auto", "auto", "NCHW", "NHWC"])
    threads = rng.choice([1, 2, 2, 3])
    program = tc.compile(
        graph, checked=True, threads=threads, layout=layout, typical=typical, **options
    )
    return saved_and_loaded(program) if case.seed % 4 == 3 else program


def first_call(program, inputs):
    """A module with state has only one plain call, so this runs it as the tools do."""
    if program.graph.live_state:
        return program.package_results(program.run_in_order(inputs), inputs)
    return program(*inputs)


def check_sizes(program, case, shapes, is_general):
    """A general module has no size written into it, so only a broadcast may be refused."""
    names = [port.name for port in program.inputs]
    for shape in shapes:
        inputs, wanted = wanted_at(case, shape)
        inputs = inputs if len(names) == 2 else [inputs[int(name[1])] for name in names]
        try:
            results = as_tuple(first_call(program, inputs))
        except tc.InputError as error:
            is_empty = wanted and not all(y.numel() for y in wanted)
            is_excused = not is_general or is_empty or "broadcast" in str(error)
            assert not wanted or (is_excused and shape != case.shape), error
            continue
        is_empty = not all(y.numel() for y in results)
        assert wanted or is_empty or not is_general, f"{shape}: torch refuses it"
        for position, pair in enumerate(zip(results, wanted or results, strict=True)):
            assert_values(*pair, f"{shape}, result {position}")


@lru_cache(16)  # several routes take each seed, and importing is half of their time
def signal_graph(seed, pattern):
    case = draw_signal(seed)
    return tc.from_torch(case.module(), *case.inputs(), shapes=[pattern] * 2)


def with_dynamic_sizes(case, is_general=False, **options):
    rng, case = random.Random(case.seed), replace(case, formats=["contiguous"] * 2)
    pattern = dynamic_axes(case, rng)
    if not wanted_at(case, case.shape)[1]:
        return "refused by torch"
    if is_general:
        graph = signal_graph(case.seed, pattern)
    else:
        try:
            graph = tc.from_torch(case.module(), *case.inputs(), shapes=[pattern] * 2)
        except tc.Error:
            return "refused"
    shapes = [case.shape, *other_shapes(case, pattern, rng, 5)]
    check_sizes(compile_dynamic(graph, case, pattern, rng, **options), case, shapes, is_general)
    return "compiled"


def dynamic_onnx(case):
    case, rng = replace(draw_signal(case.seed), dtype=torch.float32), random.Random(case.seed)
    pattern, _ = dynamic_axes(case, rng), case.layers.float()
    axes = {axis: name for axis, name in enumerate(pattern) if isinstance(name, str)}
    try:
        model = export_onnx(
            case.module(),
            tuple(case.inputs()),
            input_names=["x0", "x1"],
            dynamic_axes={"x0": axes, "x1": axes},
            opset_version=[13, 17, 20][case.seed % 3],
        )
    except Exception:
        return "refused by torch"
    try:
        graph = tc.from_onnx(model)
    except tc.UnsupportedError:
        return "refused"
    shapes = [case.shape, *other_shapes(case, pattern, rng, 3)]
    check_sizes(compile_dynamic(graph, case, pattern, rng), case, shapes, is_general=False)
    return "compiled"


def check_stream(stream, inputs, wanted, dims, lengths):
    """`dims` are the streamed axes of the inputs and then of each result."""
    pieces, at, (dim, *places) = [], 0, dims
    while at < (total := inputs[0].shape[dim]):
        count = min(next(lengths), total - at)
        pieces.append(as_tuple(stream.push(*(x.narrow(dim, at, count) for x in inputs))))
        at += count
    pieces.append(as_tuple(stream.flush()))
    for number, (want, place, *own) in enumerate(zip(wanted, places, *pieces, strict=True)):
        assert_values(torch.cat(own, place), want, f"{inputs[0].shape}, result {number}")


def streamed(case, **options):
    case, rng = draw_signal(case.seed), random.Random(case.seed)
    pattern = dynamic_axes(case, rng)
    dim = rng.choice([axis for axis, name in enumerate(pattern) if axis and isinstance(name, str)])
    program = compile_dynamic(signal_graph(case.seed, pattern), case, pattern, rng, **options)
    try:
        stream = program.stream(name := pattern[dim])
    except tc.UnsupportedError as error:
        assert "whole" in case.traits, error
        return "refused"
    shapes = (port.shape for port in program.outputs)
    places = [
        [a for a, size in enumerate(s) if name in str(size).replace("min", "")] for s in shapes
    ]
    if not all(places):
        return "partly streamed"
    for shape in [case.shape, *other_shapes(case, pattern, rng, 1 if options else 3)]:
        inputs, wanted = wanted_at(case, shape)
        try:
            program.sizes_of(inputs)
        except tc.InputError:
            continue
        if not wanted:
            continue
        sizes = rng.choice([[1], [0, 1, 2, 3], [2, 5, 11], [7], [0, 1000]][2 * bool(options) :])
        lengths = iter(lambda sizes=sizes: rng.choice(sizes), None)
        check_stream(stream, inputs, wanted, [dim, *(p for (p,) in places)], lengths)
    return "compiled"


SIZE_ROUTES = {
    "dynamic module": unless_random(with_dynamic_sizes),
    "dynamic sizes": lambda case: with_dynamic_sizes(draw_signal(case.seed), is_general=True),
    "dynamic onnx": dynamic_onnx,
    "stream": streamed,
}
CUDA_ROUTES = {
    "dynamic cuda": lambda case: with_dynamic_sizes(
        draw_signal(case.seed), is_general=True, **CUDA
    ),
    "stream cuda": lambda case: streamed(case, **CUDA),
}
