"""What the tests share: small graphs, random integers and strategies for convolutions."""

import gc
import io
import pickle
import sys
import tempfile
import tracemalloc
import warnings
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, settings
from hypothesis import strategies as st

import tinyconv as tc
from tinyconv.runtime.cpu.host import is_runnable, resolve_cpu
from tinyconv.tools.analysis.differences import relative_error

ALGORITHMS = [
    ("conv", "direct"),
    ("conv", "im2col"),
    ("conv", "across_groups"),
    ("conv_transpose", "zero_insert"),
    ("conv_transpose", "direct"),
    ("conv_transpose", "gemm_col2im"),
    ("conv_transpose", "subpixel"),
]
LAYOUTS = ["NCHW", "NHWC"]
# This processor, and the older ones whose code it can run.
ARCHES = [None, *(a for a in ("x86-64-v3", "x86-64-v2") if is_runnable(resolve_cpu(a, 1)))]


def cut_overheads():
    """Spares a process that has finished its imports two kinds of repeated work."""
    # By default, collections of cycles take an eighth of the time, in walking through torch.
    gc.freeze()
    gc.set_threshold(100_000, 10, 100)
    # For each namespace in each export, torch looks up all its composite ops again.
    exporting = sys.modules.get("torch._export.utils")
    if look_up := getattr(exporting, "_materialize_cpp_cia_ops", None):
        exporting._materialize_cpp_cia_ops = cache(look_up)


def compile_everything(function, backend="tinyconv", **settings):
    """Does as `torch.compile`, but leaves no piece to torch for being small."""
    options = {"everything": True} if backend == "tinyconv" else None
    return torch.compile(function, backend=backend, options=options, **settings)


def compile_by_buckets(function, backend="tinyconv", options=None, **settings):
    """Has Dynamo cut each graph at every weight, as at DistributedDataParallel's buckets."""
    from torch._dynamo.backends.distributed import DDPOptimizer

    compile_part = torch._dynamo.lookup_backend(backend)
    if backend == "tinyconv":
        compile_part = partial(compile_part, options={"everything": True} | (options or {}))

    def cutting(graph, arguments):
        return DDPOptimizer(1, compile_part, first_bucket_cap=1).compile_fn(graph, arguments)

    cutting.reset = getattr(torch._dynamo.lookup_backend(backend), "reset", lambda: None)
    return torch.compile(function, backend=cutting, **settings)


def slow_except(cases, *quick):
    """Parameters, of which `make test` runs some, and `make test-slow` the rest."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


def fewer_examples(divisor):
    """Hypothesis starts with the simplest example that it can draw, so that one does not count."""
    return settings(max_examples=1 + max(settings().max_examples // divisor, 3))


def graph_of(function, *shapes, dtype="float32"):
    """The graph of `function` applied to inputs x0, x1, ... of these shapes."""
    graph = tc.Graph()
    results = function(*(graph.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)))
    for result in results if isinstance(results, tuple) else [results]:
        graph.output(result)
    return graph


def relu_conv(rng, x, outputs, kernel=1, groups=1, **options):
    weight = rng.normal(size=(outputs, x.shape[1] // groups, kernel, kernel))
    weight /= np.sqrt(weight[0].size)
    bias = rng.normal(size=outputs)
    return tc.relu(tc.conv(x, weight, bias, padding=kernel // 2, groups=groups, **options))


def small_integers(rng, shape, dtype="float32"):
    """Sums of products of these are exact in float32."""
    return rng.integers(-4, 5, shape).astype(dtype)


def assert_close(got, want, bound=2e-5):
    got = got.detach() if isinstance(got, torch.Tensor) else got
    assert relative_error(np.asarray(got), np.asarray(want, np.float64)) <= bound


def assert_matches_torch(graph, **options):
    program = tc.compile(graph, **options)
    result = tc.compare(program)
    assert result.ok, f"{result}\n{graph}"
    return program


def with_peak_bytes(function, *arguments):
    """A call's result, and the most memory that Python and NumPy held for it at once."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def saved_and_loaded(program, **options):
    """The program as `tc.load` gives it back, from a file that is gone by then."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="error"):
        program.save(path := Path(folder, "model.tinyconv"), **options)
        return tc.load(path)


def labels(program, stage):
    """The ops of a graph stage, less its inputs and constants."""
    found = (node.op.label for node in program.ir(stage).nodes)
    return [label for label in found if label not in ("input", "constant")]


@dataclass
class Layer:
    op: str
    x: tuple
    weight: tuple
    bias: bool
    options: dict

    @property
    def channels(self):
        return self.weight[0] if self.op == "conv" else self.weight[1] * self.options["groups"]

    def build(self, x, weight, bias, **more):
        return getattr(tc, self.op)(x, weight, bias, **self.options, **more)


# Around the vector widths of every target: 2, 4, 8 and 16.
CHANNELS = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33])


@st.composite
def layers(draw, op):
    rank = draw(st.integers(1, 3))

    def each_axis(strategy):
        return tuple(draw(strategy) for _ in range(rank))

    grouping = draw(st.sampled_from(["dense", "dense", "grouped", "depthwise", "small groups"]))
    groups, inputs, outputs = 1, draw(CHANNELS), draw(CHANNELS)
    if grouping == "grouped":
        groups = draw(st.integers(2, 3))
    elif grouping == "depthwise":
        groups, inputs, outputs = draw(CHANNELS), 1, draw(st.integers(1, 3))
    elif grouping == "small groups":
        groups, inputs, outputs = draw(CHANNELS), draw(st.integers(2, 4)), draw(st.integers(1, 6))
    size = each_axis(st.integers(1, [40, 18, 6][rank - 1]))
    kernel = each_axis(st.integers(1, [12, 5, 3][rank - 1]))
    stride, dilation = (each_axis(st.sampled_from([1, 1, 2, 3])) for _ in range(2))
    amount = st.integers(0, 3)
    rules = ["valid", "same", "same_lower"] + ["full"] * (op == "conv")
    padding = draw(
        st.sampled_from(rules)
        | amount
        | st.lists(amount, min_size=rank, max_size=rank)
        | st.lists(st.tuples(amount, amount), min_size=rank, max_size=rank)
    )
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if op == "conv":
        weight = (groups * outputs, inputs, *kernel)
        modes = ["zeros", "zeros", "zeros", "reflect", "replicate", "circular"]
        options["padding_mode"] = draw(st.sampled_from(modes))
    else:
        weight = (groups * inputs, outputs, *kernel)
        limits = map(max, stride, dilation)
        options["output_padding"] = tuple(draw(st.integers(0, limit - 1)) for limit in limits)
    batch = draw(st.sampled_from([(), (1,), (1,), (2,), (3,)]))
    layer = Layer(op, (*batch, groups * inputs, *size), weight, draw(st.booleans()), options)
    try:
        graph_of(lambda x, w: layer.build(x, w, None), layer.x, weight)
    except tc.GraphError:
        assume(False)
    return layer


def as_tensors(*arrays):
    return [torch.tensor(np.asarray(array), dtype=torch.float64) for array in arrays]


class Lambda(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export_onnx(module, inputs, dynamo=False, **options):
    """The model that one of torch's two exporters writes, as bytes."""
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            exported = torch.onnx.export(module, inputs, dynamo=True, verbose=False, **options)
            return exported.model_proto.SerializeToString()
        torch.onnx.export(module, inputs, file := io.BytesIO(), dynamo=False, **options)
        return file.getvalue()


def check_op(function, reference, *arrays):
    """Holds a `tc` function of floats to a torch one: on both targets, as text, pickled, and in
    its gradients.
    """
    graph = graph_of(function, *(x.shape for x in arrays))
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    want = reference(*tensors)
    cotangent = np.random.default_rng(0).normal(size=want.shape)
    gradients = torch.autograd.grad(want, tensors, torch.tensor(cotangent))
    for target in ({}, {"target": "cuda", "emulate": True}):
        assert_close(tc.compile(graph, **target)(*arrays), want.detach())
        backward = tc.compile(tc.grad(graph), **target)
        for got, gradient in zip(backward.run_flat(*arrays, cotangent), gradients, strict=True):
            assert_close(got, gradient)
    assert str(tc.parse(str(graph), constants=graph)) == str(graph)
    assert_close(tc.compile(pickle.loads(pickle.dumps(graph)))(*arrays), want.detach())
