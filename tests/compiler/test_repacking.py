"""New weights are packed without compiling, unless they change what a pass decides."""

import gc
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torchvision.ops import FrozenBatchNorm2d

import tinyconv as tc
from tests.compiler.test_entries import with_other_weights
from tests.compiler.test_user_passes import Own
from tests.helpers import Lambda, as_tensors, assert_close
from tests.test_random_networks import random_network
from tinyconv.compiler import compiling, repacking
from tinyconv.compiler.options import Options
from tinyconv.compiler.repacking import Repackable
from tinyconv.errors import CompilerError
from tinyconv.ir.arrays import real_array
from tinyconv.ir.module import Module
from tinyconv.passes import pipeline
from tinyconv.runtime.cpu import executable, weights

OPTIONS = Options(threads=1)


def graph_with_weights(function, x, arrays, layouts=None):
    """Returns the graph of `function(x, **arrays)`, in which all of those are inputs."""
    graph = tc.Graph()
    values = {}
    for name, array in {"x": x, **arrays}.items():
        layout = (layouts or {}).get(name, "NCHW")
        shape = np.moveaxis(array, 1, -1).shape if layout == "NHWC" else array.shape
        values[name] = graph.input(name, shape, array.dtype, layout)
    graph.output(function(**values))
    return graph


def repackable(function, x, arrays, options=OPTIONS, **layouts):
    return Repackable(graph_with_weights(function, x, arrays, layouts), list(arrays), options)


def run(program, x, arrays):
    (y,) = program.load(list(arrays.values())).run([x])
    return y


def in_torch(function, x, arrays):
    tensors = map(torch.tensor, (x, *arrays.values()))
    return function(*(t.double() if t.is_floating_point() else t for t in tensors), lib=F)


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def block(x, weight, mean, variance, gain, shift, lib=tc):
    y = F.conv2d(x, weight) if lib is F else tc.conv(x, weight)
    return lib.batch_norm(y, mean, variance, gain, shift)


def block_weights(rng, kernel=3, channels=16):
    mean, gain, shift = normal(rng, 3, channels)
    weight = normal(rng, channels, 16, kernel, kernel)
    variance = rng.uniform(0.5, 2, channels).astype("float32")
    return {"weight": weight, "mean": mean, "variance": variance, "gain": gain, "shift": shift}


@pytest.fixture
def x(rng):
    return normal(rng, 1, 16, 14, 14)


def forbid_compiling(monkeypatch):
    monkeypatch.delattr(compiling, "run_passes")
    monkeypatch.delattr(weights, "plan_prepacking")


def test_new_weights_need_no_pass_and_give_the_code_and_bits_of_constants(x, rng, monkeypatch):
    first, second = block_weights(rng), block_weights(rng)
    first["gain"][:] = 0  # as in a residual block before training
    program = repackable(block, x, first)
    old = program.load(list(first.values()))
    graph = tc.Graph()
    graph.output(block(graph.input("x", x.shape), **second))
    constant = tc.compile(graph, threads=1)
    assert "winograd" in constant.dump("plan_conv")

    forbid_compiling(monkeypatch)
    monkeypatch.delattr(executable, "link")
    new = program.load(list(second.values()))
    assert new.executable.code.objects == constant.backend.executable.code.objects
    assert np.array_equal(new.run([x])[0], constant(x))
    assert_close(new.run([x])[0], in_torch(block, x, second))
    assert_close(old.run([x])[0], in_torch(block, x, first))
    assert program.compilations == 1


def test_a_filter_that_becomes_designed_gets_a_variant_and_both_stay(x, rng):
    learned = {"weight": normal(rng, 16, 16, 3, 3)}
    program = repackable(tc.conv, x, learned)
    x, before = x.round(), run(program, x.round(), learned)
    for _ in range(2):
        designed = {"weight": rng.integers(-4, 5, (16, 16, 3, 3)).astype("float32")}
        exact = F.conv2d(*as_tensors(x, designed["weight"]))
        assert np.array_equal(run(program, x, designed), exact)
        assert np.array_equal(run(program, x, learned), before)
    assert program.compilations == 2


@pytest.mark.parametrize(
    ("shape", "groups", "is_averaged"),
    [((16, 1, 3, 3), 16, False), ((16, 16, 1, 1), 1, False), ((16, 16, 1, 1), 1, True)],
)
def test_zeros_that_become_learned_compile_only_where_that_matters(
    shape, groups, is_averaged, x, rng
):
    def network(x, weight, lib=tc):
        y = (F.conv2d if lib is F else tc.conv)(x, weight, groups=groups)
        return (F.avg_pool2d if lib is F else tc.avg_pool)(y, 2) if is_averaged else y

    zeros, learned = {"weight": np.zeros(shape, "float32")}, {"weight": normal(rng, *shape)}
    program = repackable(network, x, zeros)
    assert not run(program, x, zeros).any()
    assert_close(run(program, x, learned), in_torch(network, x, learned))
    assert program.compilations == 1 + is_averaged


@pytest.mark.parametrize("name", ["gain", "mean", "weight"])
def test_a_norm_that_would_overflow_its_weights_is_no_longer_folded(name, x, rng):
    usual = block_weights(rng, kernel=1)
    program = repackable(block, x, usual)
    run(program, x, usual)
    extreme = {name: array.copy() for name, array in usual.items()}
    extreme[name].flat[0] = np.inf
    got, want = run(program, x, extreme), in_torch(block, x, extreme).numpy()
    assert np.array_equal(got, run(repackable(block, x, extreme), x, extreme), equal_nan=True)
    assert not np.isfinite(got[:, 0]).any() and program.compilations == 2
    assert_close(got[:, 1:], want[:, 1:])


def test_weights_that_start_equal_stay_apart(rng):
    def network(x, left, right, lib=tc):
        return lib.linear(x, left) * lib.linear(x, right)

    x, weight = normal(rng, 3, 8), normal(rng, 8, 8)
    program = repackable(network, x, {"left": weight, "right": weight})
    run(program, x, {"left": weight, "right": weight})
    parted = {"left": weight, "right": normal(rng, 8, 8)}
    assert_close(run(program, x, parted), in_torch(network, x, parted))
    assert program.compilations == 1


def test_what_is_computed_from_weights_alone_is_computed_again(rng):
    def network(x, direction, length, table, rows, lib=tc):
        weight = direction * (length / lib.linear(direction**2, direction[:1] * 0 + 1) ** 0.5)
        return lib.linear(x + table[rows], weight)

    def new_weights():
        shapes = {"direction": (20, 16), "length": (20, 1), "table": (9, 16)}
        floats = {name: normal(rng, *shape) for name, shape in shapes.items()}
        return floats | {"rows": rng.integers(0, 9, 3)}

    x = normal(rng, 3, 16)
    program = repackable(network, x, new_weights())
    for arrays in new_weights(), new_weights():
        assert_close(run(program, x, arrays), in_torch(network, x, arrays))
    assert program.compilations == 1
    with pytest.raises(tc.InputError, match="out of range"):
        run(program, x, arrays | {"rows": np.array([0, 1, 9])})


def test_an_index_that_is_bad_only_in_a_branch_may_become_good(rng):
    def network(x, table, rows):
        return tc.cond(x[0] > 0, lambda: x + table[rows], lambda: x)

    x, table = np.array([1, 2], "float32"), normal(rng, 5)
    bad, good = ({"table": table, "rows": np.array(rows)} for rows in ([1, 7], [1, 4]))
    program = repackable(network, x, bad)
    assert np.array_equal(run(program, -x, bad), -x)
    assert np.array_equal(run(program, x, good), x + table[[1, 4]])
    with pytest.raises(tc.InputError):
        run(program, x, bad)


def test_quantised_weights_tie_the_code_to_their_values(rng, monkeypatch):
    def network(x, codes, scale):
        return tc.linear(tc.dequantize_linear(x, 0.5), tc.dequantize_linear(codes, scale))

    def new_weights(largest):
        codes = rng.integers(-largest, largest, (8, 32)).astype("int8")
        return {"codes": codes, "scale": np.array(rng.uniform(0.5, 1), "float32")}

    monkeypatch.setattr(repacking, "MOST_VARIANTS", 1)
    x = rng.integers(0, 256, (3, 32)).astype("uint8")
    program = repackable(network, x, small := new_weights(2))
    for arrays in small, small, new_weights(127), small:
        want = x * 0.5 @ (arrays["codes"].T * arrays["scale"].astype("float64"))
        assert_close(run(program, x, arrays), want)
    assert program.compilations == 3


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_any_strides_give_the_same_bits_and_no_array_is_kept_or_written(layout, x, rng):
    arrays = block_weights(rng, kernel=2, channels=8)
    program = repackable(block, x, arrays, weight=layout)
    channels_last = np.moveaxis(np.moveaxis(arrays["weight"], 1, -1).copy(), -1, 1)
    results = []
    gc.disable()
    try:
        for weight in channels_last, arrays["weight"], np.repeat(arrays["weight"], 2, 0)[::2]:
            arrays_given = [array.copy(order="K") for array in arrays.values()]
            arrays_given[0] = weight.view()
            for array in arrays_given:
                array.flags.writeable = False
            backend = program.load(arrays_given)
            results += backend.run([x])
            watched = list(map(weakref.ref, [*arrays_given, backend.executable.weights]))
            del arrays_given, array, backend
            assert not any(reference() is not None for reference in watched)
    finally:
        gc.enable()
    assert_close(results[0], in_torch(block, x, arrays))
    assert all(np.array_equal(y, results[0]) for y in results) and program.compilations == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_in_half_precision(dtype, x, rng):
    def halves(arrays):
        return {name: real_array(torch.tensor(a).to(dtype)) for name, a in arrays.items()}

    (x,) = halves({"x": x}).values()
    program = repackable(block, x, halves(block_weights(rng, kernel=1)))
    for _ in range(2):
        arrays = halves(block_weights(rng, kernel=1))
        wide = {name: array.astype("float32") for name, array in arrays.items()}
        want = in_torch(block, x.astype("float32"), wide)
        assert_close(run(program, x, arrays).astype("float32"), want, torch.finfo(dtype).eps)
    assert program.compilations == 1


def test_dynamic_sizes_with_an_input_that_only_carries_one(rng):
    graph = tc.Graph()
    (rows, _) = graph.input("sizes", ("n", 0)).shape
    weight, x = graph.input("weight", (4, 8)), graph.input("x", (2 * rows, 8))
    graph.output(tc.linear(x, weight))
    graph.typical = {"n": 3}
    program = Repackable(graph, ["weight"], OPTIONS)
    for n in 1, 5:
        x, weight = normal(rng, 2 * n, 8), normal(rng, 4, 8)
        (y,) = program.load([weight]).run([np.empty((n, 0), "float32"), x])
        assert_close(y, x.astype("float64") @ weight.T)
    assert program.compilations == 1


def test_a_pickle_has_code_but_no_weights_and_can_still_compile(x, rng, monkeypatch):
    first, second = block_weights(rng, kernel=1), block_weights(rng, kernel=1)
    program = repackable(block, x, first)
    run(program, x, first)
    content = pickle.dumps(program)
    assert not any(array.tobytes()[:16] in content for array in first.values())
    with monkeypatch.context() as patch:
        forbid_compiling(patch)
        restored = pickle.loads(pickle.dumps(pickle.loads(content)))
        assert np.array_equal(run(restored, x, second), run(program, x, second))
    second["gain"][0] = np.nan
    assert_close(run(restored, x, second)[:, 1:], in_torch(block, x, second)[:, 1:])
    assert restored.compilations == 1


def test_a_graph_without_weights_pickles_as_code_alone(rng, monkeypatch):
    x = normal(rng, 5)
    program = repackable(lambda x: x * np.arange(5), x, {})
    want = run(program, x, {})
    forbid_compiling(monkeypatch)
    content = pickle.dumps(program)
    assert b"Graph" not in content and np.array_equal(run(pickle.loads(content), x, {}), want)


def doubled(x, position):
    return x[position] * 2


def test_a_pickle_has_no_code_for_an_op_that_a_user_may_edit(rng):
    x = normal(rng, 5)
    program = repackable(lambda x: tc.apply(Own(doubled), x), x, {})
    want = run(program, x, {})
    restored = pickle.loads(pickle.dumps(program))
    assert np.array_equal(run(restored, x, {}), want) and restored.compilations == 1


@pytest.mark.slow
def test_a_fresh_process_loads_a_pickle_without_the_pipeline(x, rng):
    program = repackable(block, x, first := block_weights(rng))
    run(program, x, first)
    second = block_weights(rng)
    script = """
import pickle, sys
program, arrays, x = pickle.load(sys.stdin.buffer)
sys.stdout.buffer.write(program.load(arrays).run([x])[0].tobytes())
assert "tinyconv.passes.pipeline" not in sys.modules
"""
    content = pickle.dumps((program, list(second.values()), x))
    got = subprocess.run([sys.executable, "-c", script], input=content, capture_output=True)
    assert got.stdout == run(program, x, second).tobytes() and not got.returncode, got.stderr


def test_threads_load_their_own_weights(rng):
    x, sets = normal(rng, 3, 8), [{"weight": normal(rng, 8, 8)} for _ in range(8)]
    program = repackable(tc.linear, x, sets[0])
    with ThreadPoolExecutor(2) as pool:
        for arrays, y in zip(sets, pool.map(lambda a: run(program, x, a), sets), strict=True):
            assert_close(y, x.astype("float64") @ arrays["weight"].T)


@pytest.mark.slow
def test_cuda_takes_copies_of_the_weights(x, rng):
    options = replace(OPTIONS, target="cuda", emulate=True)
    program = repackable(block, x, block_weights(rng), options, weight="NHWC")
    for _ in range(2):
        arrays = block_weights(rng)
        want, backend = in_torch(block, x, arrays), program.load(list(arrays.values()))
        for array in arrays.values():
            array[...] = 1
        assert_close(backend.run([x])[0], want)


def test_no_loops_stay_alive(rng):
    def modules():
        return {id(x) for x in gc.get_objects() if type(x) is Module}

    x, arrays = normal(rng, 3, 8), {"weight": normal(rng, 8, 8)}
    program, before = repackable(tc.linear, x, arrays), modules()
    backend = program.load(list(arrays.values()))
    assert backend.is_runnable and modules() <= before


def test_a_kernel_pass_that_breaks_the_loops_is_still_blamed(rng, monkeypatch):
    def without_arguments(kernel, threads):
        return replace(kernel, parameters=())

    monkeypatch.setattr(pipeline, "parallelize", without_arguments)
    x, arrays = normal(rng, 3, 8), {"weight": normal(rng, 8, 8)}
    monkeypatch.setattr(compiling._Watcher, "scheduled", lambda *_: None)
    with pytest.raises(CompilerError, match="parallelize made invalid IR"):
        run(repackable(tc.linear, x, arrays), x, arrays)


def parameters_of(graph):
    constants = (node for node in graph.network.nodes if isinstance(node.op, tc.ops.Constant))
    return {node.name: node.op.array for node in constants if node.op.is_parameter}


@pytest.mark.slow
@given(st.data(), st.integers(0, 2**16))
def test_a_random_network_gives_the_bits_of_constants(data, seed):
    graph = random_network(data.draw, rng := np.random.default_rng(seed))
    first = parameters_of(graph)
    nodes = (
        replace(node, op=tc.ops.Input(node.type)) if node.name in first else node
        for node in graph.network.nodes
    )
    with_inputs = graph.with_network(replace(graph.network, nodes=tuple(nodes)))
    program = Repackable(with_inputs, list(first), OPTIONS)
    program.load(list(first.values()))
    constant = tc.compile(retrained := with_other_weights(graph, rng), threads=1)
    backend = pickle.loads(pickle.dumps(program)).load(list(parameters_of(retrained).values()))
    inputs = constant.sample_inputs()
    for got, want in zip(backend.run(inputs), constant.run_in_order(inputs), strict=True):
        assert np.array_equal(got, want, equal_nan=True)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.scale = nn.Embedding(9, 6), nn.Parameter(torch.ones(8))
        self.register_buffer("positions", torch.arange(6))

    def forward(self, x):
        return x * self.scale.view(-1, 1, 1) + self.table(self.positions)


LAYERS = {
    "batch norm": lambda conv: nn.Sequential(conv, nn.BatchNorm2d(8), nn.ReLU()),
    "frozen batch norm": lambda conv: nn.Sequential(conv, FrozenBatchNorm2d(8)),
    "linear": lambda _: nn.Sequential(nn.Linear(6, 40), nn.LayerNorm(40), nn.Linear(40, 8)),
    "positions": lambda conv: nn.Sequential(conv, Positions()),
    "prelu": lambda conv: nn.Sequential(conv, nn.PReLU(8)),
    "spectral norm": parametrizations.spectral_norm,
    "weight norm": parametrizations.weight_norm,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAYERS)
def test_imported_layers_have_the_kernels_of_constants(kind, rng):
    module, x = LAYERS[kind](nn.Conv2d(8, 8, 3, padding=1)).eval(), torch.randn(1, 8, 6, 6)
    state = module.state_dict()

    def call(x, *tensors):
        return torch.func.functional_call(module, dict(zip(state, tensors, strict=True)), x)

    graph = tc.from_torch(Lambda(call), x, *state.values())
    program = Repackable(graph, [port.name for port in graph.inputs[1:]], OPTIONS)
    for _ in range(2):
        for tensor in filter(torch.is_floating_point, state.values()):
            tensor.mul_(torch.rand_like(tensor) + 0.5).add_(torch.rand_like(tensor) / 100)
        backend = program.load(list(map(real_array, state.values())))
        assert_close(backend.run([x.numpy()])[0], module(x).detach())
    constant = tc.compile(tc.from_torch(module, x), threads=1)
    assert backend.executable.code.work == constant.backend.executable.code.work
    assert program.compilations == 1


def test_weights_that_do_not_fit_are_refused(rng):
    x, weight = normal(rng, 3, 8), normal(rng, 4, 8)
    program = repackable(tc.linear, x, {"weight": weight})
    for arrays in [], [weight[:3]], [weight.astype("float64")]:
        with pytest.raises(tc.InputError, match="weight"):
            program.load(arrays)
    graph = tc.Graph()
    graph.output(graph.input("w", ("n",)))
    with pytest.raises(tc.UnsupportedError, match="dynamic shape"):
        Repackable(graph, ["w"], OPTIONS)
    with pytest.raises(tc.GraphError, match="no input"):
        Repackable(graph, ["v"], OPTIONS)
