"""Lazy constants are prepacked in native code, and nothing else keeps a copy."""

import numpy as np
import pytest

import tinyconv as tc
from benchmarks.networks import NETWORKS, build
from tests.helpers import ALGORITHMS, assert_close, graph_of, slow_except, with_peak_bytes
from tinyconv.ir import ops
from tinyconv.ir.lazy_arrays import computed, source_arrays
from tinyconv.ir.precision import decoded, rounded
from tinyconv.runtime.cpu import weights
from tinyconv.runtime.memory import aligned_bytes, view_of


def assert_prepacked_natively(module, threads=2):
    """Checks each weight against NumPy, and that NumPy has computed no large one for the plan."""
    slots = [slot for slot in module.slots.values() if slot.data is not None]
    assert slots
    memory = aligned_bytes(module.weight_bytes)
    weights.prepack_weights(module, memory, threads)
    for slot in slots:
        got, want = view_of(memory, slot.position, slot.buffer), computed(slot.data)
        if slot.buffer.storage:
            got, want = decoded(got, slot.buffer.storage), rounded(want, slot.buffer.storage)
        if slot.buffer.dtype in ("float32", "float64"):
            ulp = np.finfo(got.dtype).eps * abs(want).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=2 * ulp)
        else:
            np.testing.assert_array_equal(got, want)
    real = {id(array) for slot in slots for array in source_arrays(slot.data)}
    prepacking = weights.plan_prepacking(module)
    assert all(id(x) in real or x.size < weights.FEWEST_ELEMENTS for x in prepacking.sources)
    return prepacking


@pytest.mark.parametrize("target", slow_except(["cpu", "cuda"], "cpu"))
@pytest.mark.parametrize(("op", "algorithm"), [*ALGORITHMS, ("conv", "winograd")])
def test_native_code_gives_what_numpy_does(op, algorithm, target, rng):
    def layers(x):
        for groups, kernel in [(1, (3, 3)), (2, (5, 2)), (22, (2, 4)), (2, (3, 5))]:
            width = 37 if groups < 22 else 1
            shape = (groups * width, 22 // groups) if op == "conv" else (22, width)
            stride = (1, 1 + (groups > 1)) if op == "conv" else (2, 3)
            options = {"groups": groups, "stride": stride, "algorithm": algorithm}
            y = getattr(tc, op)(x, rng.normal(size=(*shape, *kernel)), **options)
            yield tc.batch_norm(y, *rng.uniform(0.5, 2, (4, y.shape[1])))

    if (target, algorithm) == ("cuda", "winograd"):
        algorithm = "auto"
    dtype = "float64" if len(algorithm) % 2 else "float32"
    graph = graph_of(lambda x: tuple(layers(x)), (1, 22, 19, 20), dtype=dtype)
    assert_prepacked_natively(tc.compile(graph, target=target).module, threads=1 + (op == "conv"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_no_large_weight_of_a_benchmark_network_is_left_to_numpy(name):
    module = tc.compile(tc.from_torch(*build(*NETWORKS[name]))).module
    assert_prepacked_natively(module)


def assert_held_once(graph, module):
    """Checks that the large sources are the very arrays of the graph."""
    own = {id(node.op.data) for node in graph.network.nodes if isinstance(node.op, ops.Constant)}
    prepacking = assert_prepacked_natively(module)
    assert all(id(source) in own or source.size <= 64 for source in prepacking.sources)
    assert prepacking.plan.nbytes < 20_000 and not prepacking.scratch_bytes


@pytest.mark.parametrize("dtype", slow_except(["float16", "bfloat16", "float32"], "float16"))
def test_widened_and_rearranged_weights_are_held_once(dtype, rng):
    def layers(x):
        def weight(*shape):
            return x.graph.constant(rng.normal(size=shape), dtype=dtype)

        filters = tc.flip(tc.concat([weight(7, 24, 3, 3), weight(13, 24, 3, 3)], 0), (2, 3))
        y = tc.conv(x, filters, algorithm="winograd")
        y = tc.batch_norm(y, *rng.uniform(0.5, 2, (4, 20)))
        return tc.linear(tc.reshape(y, (1, -1)), tc.permute(weight(320, 30), (1, 0)))

    graph = graph_of(layers, (1, 24, 6, 6), dtype=dtype)
    assert_held_once(graph, tc.compile(graph).module)


@pytest.mark.parametrize("codes", slow_except(["int8", "uint8"], "uint8"))
@pytest.mark.parametrize(
    "arch", slow_except(["x86-64-v3", "x86-64-v4-vnni", "aarch64", "aarch64-dotprod"], "x86-64-v3")
)
def test_quantised_weights_are_held_once(arch, codes, rng):
    def weight(x, *shape):
        values = x.graph.constant(rng.integers(-128, 128, shape).astype(codes), dtype=codes)
        return tc.dequantize_linear(values, 0.01, 128 if codes == "uint8" else 0)

    def rounded_to_bytes(x):
        return tc.dequantize_linear(tc.quantize_linear(x, 0.1, 100), 0.1, 100)

    def layers(x):
        y = tc.conv(rounded_to_bytes(x), weight(x, 40, 30, 3, 3), padding=1)
        y = tc.matmul(rounded_to_bytes(y), weight(x, 16, 20))
        return tc.linear(y, weight(x, 33, 20))  # Its input is not quantised, so it runs in floats.

    graph = graph_of(layers, (1, 30, 16, 16))
    assert_held_once(graph, tc.compile(graph, arch=arch).module)


def test_a_quantised_graph_holds_only_the_dense_arrays_that_it_reads(rng):
    def layers(x):
        transposed = tc.permute(x.graph.constant(rng.normal(size=(40, 30))), (1, 0))
        y = tc.linear(tc.linear(x, transposed), rng.normal(size=(20, 30)))
        return tc.batch_norm(y, *rng.uniform(0.5, 2, (4, 20)))

    samples = [rng.normal(size=(3, 40)).astype("f4")]
    graph = tc.quantize(graph_of(layers, (3, 40)), samples)
    arrays = [node.op.data for node in graph.network.nodes if isinstance(node.op, ops.Constant)]
    assert all(array.flags.c_contiguous for array in arrays)
    assert sum(array.nbytes for array in arrays) < 40 * 30 + 20 * 30 + 1000


def test_a_weight_that_two_layers_read_is_held_once(rng):
    tied = rng.normal(size=(100, 100)).astype("f4")
    nearly = tied.copy()
    nearly[0, 1] += 1
    graph = graph_of(lambda x: tc.linear(tc.linear(tc.linear(x, tied), tied), nearly), (2, 100))
    program, x = tc.compile(graph), rng.normal(size=(2, 100)).astype("f4")
    assert len(weights.plan_prepacking(program.module).sources) == 2
    assert_close(program(x), x @ tied.T @ tied.T @ nearly.T)


def test_nan_and_the_sign_of_zero_survive_packing(rng):
    weight = rng.normal(size=(70, 90)).astype("f4")
    weight[3, :4] = np.nan, -0.0, np.inf, 1e-42
    module = tc.compile(graph_of(lambda x: tc.linear(x, weight), (9, 90))).module
    (slot,) = (slot for slot in module.slots.values() if slot.data is not None)
    weights.prepack_weights(module, memory := aligned_bytes(module.weight_bytes))
    got = view_of(memory, slot.position, slot.buffer)
    assert got.tobytes() == np.ascontiguousarray(computed(slot.data)).tobytes()


def test_compiling_holds_little_but_the_packed_weights(rng):
    def network(x):
        for _ in range(3):
            x = tc.conv(x, rng.normal(size=(384, 384, 3, 3)), padding=1, algorithm="winograd")
            x = tc.batch_norm(x, *rng.uniform(0.5, 2, (4, 384)))
        return x

    graph = graph_of(network, (1, 384, 8, 8))
    program, peak = with_peak_bytes(tc.compile, graph)
    assert peak < 1.3 * program.module.weight_bytes
