"""Random quantised networks and narrow precisions, against their definitions in torch.

Scales are powers of two. The definition then rounds nowhere but in its quantising ops, and meets
many ties there, so the results must be exactly equal.
"""

import math
import random
from contextlib import suppress

import numpy as np
import torch

import tinyconv as tc
from tests.fuzzing.routes import assert_values
from tests.fuzzing.signals import draw_signal
from tests.fuzzing.sizes import CUDA, as_tuple, dynamic_axes, signal_graph, wanted_at
from tests.helpers import ARCHES, saved_and_loaded
from tinyconv.tools.reference.graphs import run_with_torch

CHANNELS = [1, 2, 3, 4, 6, 8, 12, 16, 17, 24, 32, 48, 64, 70]
SPREAD = 40  # of the whole numbers behind a value, roughly


class Quantized:
    """Every value has a spread of about 1."""

    def __init__(self, seed, may_open=True):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        pick, self.graph = self.random.choice, tc.Graph()
        self.rank = pick([1, 2, 2, 2, 3])
        sides = [self.random.randint(1, [300, 44, 9][self.rank - 1]) for _ in range(self.rank)]
        self.shape = (pick([1, 1, 2]), pick(CHANNELS), *sides)
        self.is_dynamic = may_open and self.random.random() < 0.25
        x = self.graph.input("x", (*self.shape[:-1], "w") if self.is_dynamic else self.shape)
        values = [self.rounded(x)]
        steps = [*[self.conv] * 5, self.transposed, self.linear, self.pool, self.join, self.join]
        for _ in range(self.random.randint(1, 5)):
            with suppress(tc.GraphError):
                y = pick(steps)(values[-1] if self.random.random() < 0.8 else pick(values), values)
                y = pick([tc.relu, lambda y: tc.clip(y, -0.5, 1.5), *[lambda y: y] * 2])(y)
                values.append(self.rounded(y))
        for value in values[-pick([1, 2]) :]:
            self.graph.output(value)

    def rounded(self, x):
        dtype, scale = (
            self.random.choice(["uint8", "uint8", "int8"]),
            2.0 ** -self.random.randint(4, 6),
        )
        zero = self.random.choice([0, 0, 128, self.random.randint(0, 255)]) - 128 * (
            dtype == "int8"
        )
        return tc.dequantize_linear(tc.quantize_linear(x, scale, zero, dtype), scale, zero)

    def weight(self, shape, axis, terms):
        dtype, zero = self.random.choice([("int8", 0)] * 5 + [("uint8", 128), ("uint8", 90)])
        cells = (
            self.rng.normal(zero, SPREAD, shape).round().clip(*[(-128, 127), (0, 255)][zero > 0])
        )
        power = round(math.log2(SPREAD * math.sqrt(terms)))
        scales = 2.0 ** -self.rng.integers(power, power + 2, self.random.choice([1, shape[axis]]))
        return tc.dequantize_linear(self.graph.constant(cells, dtype), scales, zero, axis=axis)

    def bias(self, channels):
        return self.random.choice([None, self.rng.integers(-16, 16, channels) / 32])

    def geometry(self, x):
        pick, channels = self.random.choice, x.shape[1]
        groups = pick([1, 1, 1, channels, math.gcd(channels, 2), math.gcd(channels, 4)])
        kernel = pick([[3] * self.rank] * 2 + [[pick([1, 1, 2, 3, 4, 5]) for _ in x.shape[2:]]])
        options = {
            "stride": [pick([1, 1, 1, 1, 2, 3]) for _ in kernel],
            "dilation": [pick([1] * 6 + [2]) for _ in kernel],
            "padding": [pick([k // 2, k // 2, 0, (1, 2)]) for k in kernel],
        }
        options["padding"] = [p if isinstance(p, tuple) else (p, p) for p in options["padding"]]
        outputs = pick([1, 1, 2]) if groups == channels > 1 else pick(CHANNELS)
        return channels // groups, outputs, groups, kernel, options

    def conv(self, x, _):
        inputs, outputs, groups, kernel, options = self.geometry(x)
        weight = self.weight((outputs * groups, inputs, *kernel), 0, inputs * math.prod(kernel))
        options["padding_mode"] = self.random.choice(["zeros"] * 5 + ["reflect", "replicate"])
        options["algorithm"] = self.random.choice(["auto"] * 8 + ["direct", "im2col"])
        return tc.conv(x, weight, self.bias(outputs * groups), groups=groups, **options)

    def transposed(self, x, _):
        inputs, outputs, groups, kernel, options = self.geometry(x)
        weight = self.weight((inputs * groups, outputs, *kernel), 1, inputs * math.prod(kernel))
        algorithms = ["auto"] * 4 + ["direct", "subpixel", "gemm_col2im", "zero_insert"]
        options["algorithm"] = self.random.choice(algorithms)
        return tc.conv_transpose(x, weight, self.bias(outputs * groups), groups=groups, **options)

    def linear(self, x, _):
        inputs, outputs, order = x.shape[1], self.random.choice(CHANNELS), list(range(2, x.ndim))
        rows = tc.permute(x, [0, *order, 1])
        if self.random.random() < 0.5:
            y = rows @ self.weight((inputs, outputs), 1, inputs)
        else:
            y = tc.linear(rows, self.weight((outputs, inputs), 0, inputs), self.bias(outputs))
        return tc.permute(y, [0, x.ndim - 1, *range(1, x.ndim - 1)])

    def pool(self, x, _):
        return self.random.choice(
            [
                lambda: tc.max_pool(x, 3, 2, 1),
                lambda: tc.avg_pool(x, 2, 1, 1),
                lambda: tc.pad(x, [1, 2]),
                lambda: tc.interpolate(x, scale_factor=2),
            ]
        )()

    def join(self, x, values):
        other = self.random.choice([v for v in values if v.shape[2:] == x.shape[2:]])
        if other.shape == x.shape and self.random.random() < 0.7:
            return self.random.choice([x + other, x - other * 0.5])
        return tc.concat([x, other], 1)

    def inputs(self):
        widths = [self.shape[-1], *[self.random.randint(1, 70) for _ in range(2 * self.is_dynamic)]]
        shapes = [(*self.shape[:-1], width) for width in widths]
        return [torch.tensor(self.rng.integers(-300, 300, shape) / 128).float() for shape in shapes]

    def check(self, run):
        for x in self.inputs():
            with suppress(*[tc.InputError] * self.is_dynamic):
                results = as_tuple(run(x))
                wanted = run_with_torch(self.graph.network, [x], "float64")
                for got, want in zip(results, wanted, strict=True):
                    assert torch.equal(torch.as_tensor(got).double(), want), self.graph


def exactly(case, **options):
    network = Quantized(case.seed)
    pick = network.random.choice
    options = options or {"arch": pick([None, *ARCHES]), "threads": pick([1, 2, 3])}
    options["layout"] = pick(["auto", "auto", "auto", "NCHW", "NHWC"])
    program = tc.compile(network.graph, checked=True, **options)
    network.check(saved_and_loaded(program) if case.seed % 3 == 1 else program)
    return "compiled"


def _signal(case):
    case = draw_signal(case.seed)
    inputs, wanted = wanted_at(case, case.shape)
    rng = random.Random(case.seed)
    pattern = dynamic_axes(case, rng) if rng.random() < 0.3 else case.shape
    is_usable = wanted and case.dtype == torch.float32
    return is_usable and (signal_graph(case.seed, pattern), inputs, wanted)


def calibrated(case):
    if not (found := _signal(case)):
        return "skipped"
    graph, inputs, wanted = found
    try:
        program = tc.compile(tc.quantize(graph, [tuple(inputs)]), checked=True)
    except tc.UnsupportedError:
        return "refused"
    assert (result := tc.compare(program, *inputs, blame=False)), f"{result}\n{program.graph}"
    for got, want in zip(as_tuple(program(*inputs)), wanted, strict=True):
        assert (got - want).norm() <= 0.25 * max(want.norm(), want.numel() ** 0.5), program.graph
    return "compiled"


def in_bfloat16(case):
    if not (found := _signal(case)):
        return "skipped"
    program = tc.compile(found[0], checked=True, precision="bfloat16")
    assert (result := tc.compare(program, *found[1], blame=False)), f"{result}\n{program.graph}"
    if any("vdpbf16ps" in str(node.tiling) for node in program.last_graph.nodes):
        return "rounded"
    for number, pair in enumerate(zip(as_tuple(program(*found[1])), found[2], strict=True)):
        assert_values(*pair, f"result {number}")
    return "not rounded"


QUANTIZED_ROUTES = {
    "int8": exactly,
    "int8 cuda": lambda case: exactly(case, **CUDA),
    "quantize": calibrated,
    "bfloat16": in_bfloat16,
}
