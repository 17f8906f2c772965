import pickle
import re

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import assert_matches_torch, graph_of, relu_conv

ON_GPU = {"target": "cuda", "emulate": True}


def small(shape=(1, 6, 9, 11), **options):
    rng = np.random.default_rng(0)
    return graph_of(lambda x: relu_conv(rng, x, 20, 3, name="conv1", **options), shape)


def tiled(s):
    s = s.split("o", 16).split("w", 3).reorder("h", "o.o", "w", "c", "kh", "kw", "w.i", "o.i")
    return s.vectorize("o.i").unroll("w.i").parallelize("h").threads("w").pack_weights()


def unrolled_in_even_parts(s):
    s = s.unroll("w").split_evenly("y.w", 4, "part").place_bounds("y.part", "y.part")
    return s.compute_at("sum", "y.part")


@pytest.mark.parametrize("target", [{}, ON_GPU])
def test_a_schedule_gives_the_kernel_its_loops(target):
    program = assert_matches_torch(small(), schedules={"conv1": tiled}, checked=True, **target)
    text = program.dump("tile")
    assert f"for y.h in {'block' if target else 'parallel'}(9)" in text
    assert "sum = register(f32[3, 16]" in text
    assert str(tc.parse(text)) == text
    assert program.schedule("conv1").steps[0] == ("split", "o", 16)


def test_each_schedule_is_its_own_program_and_outlasts_a_pickle():
    programs = [tc.compile(small(), schedules={"conv1": f}) for f in (tiled, lambda s: s)]
    assert programs[0].dump("llvm") != programs[1].dump("llvm")
    assert pickle.loads(pickle.dumps(programs[0])).dump() == programs[0].dump()


def test_equal_layers_keep_their_own_schedules():
    rng = np.random.default_rng(0)

    def chain(x):
        for name in "abcd":
            x = relu_conv(rng, x, 16, 3, name=name)
        return x

    schedules = {"b": tiled, "c": lambda s: s.stage_input("h")}
    program = assert_matches_torch(graph_of(chain, (1, 16, 9, 11)), schedules=schedules)
    assert program.dump("tile", "b").count("unrolled(3)") and "padded" in program.dump("tile", "c")


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (lambda s: s.parallelize("c"), 'parallelize("c"): the steps of c add to one result'),
        (lambda s: s.threads("kh"), "would race"),
        (lambda s: s.split("oc", 4), "there is no loop 'oc'"),
        (lambda s: s.split("o", 0), "at least 1"),
        (lambda s: s.split("o", 2.5), "whole number"),
        (lambda s: s.split("o", 2, "x; exit()"), "a name of its own"),
        (lambda s: s.fuse("w", "c"), "a loop of the sum and a loop of the result"),
        (lambda s: s.reorder("h", "h"), "each once"),
        (lambda s: s.vectorize("o").reorder("o", "c"), "a vector last"),
        (lambda s: s.unroll("o", "h", "w"), "the most is 256"),
        (lambda s: s.stage_input("kw"), "outside the sum"),
    ],
)
def test_a_bad_step_names_itself_its_reason_and_the_loops(steps, reason):
    with pytest.raises(tc.ScheduleError, match=re.escape(reason)) as caught:
        tc.compile(small(), schedules={"conv1": steps})
    assert "'conv1'" in str(caught.value) and "c (6, reducing)" in str(caught.value)


@pytest.mark.parametrize(
    ("graph", "schedules", "options", "reason"),
    [
        (small(algorithm="winograd"), {"conv1": tiled}, {}, "there is no loop 'kh'"),
        (small((1, 6, "h", 11)), {"conv1": lambda s: s.unroll("h")}, {}, "dynamic extent h"),
        (small((1, 6, "h", 11)), {"conv1": lambda s: s.split("h", 2**64)}, {}, "the most is"),
        (small(), {"conv1": unrolled_in_even_parts}, {}, "w has the dynamic extent"),
        (small(), {"conv1": lambda s: s.implicit_gemm((16, 16), 8, slices=4)}, ON_GPU, "makes 1"),
        (small(), {"conv1": lambda s: s.algorithm("fft")}, {}, "no 'fft'; it has .*'im2col'"),
        (small(), {"relu": lambda s: s.algorithm("direct")}, {}, "'relu' is no convolution"),
        (small(), {"conv1": lambda s: s.select("other").prefetch()}, {}, "'other' is no sum"),
        (small(), {"conv1": lambda s: s.pack_weights(["o", "c"])}, {}, "list each of"),
        (small(), {"conv1": lambda s: s.fuse_tiles("conv1.direct", "x")}, {}, "each read the one"),
        (small(), {"conv1": lambda s: s.split_evenly("w", 4, "part")}, {}, "no place_bounds"),
        (small(), {"conv1": lambda s: s.bind("warp", "h")}, {}, "for a GPU"),
        (small(), {"conv1": lambda s: s.implicit_gemm((16, 16), 8)}, {}, "for a GPU"),
        (small(), {"conv1": lambda s: s.implicit_gemm((16, 16), 8)}, ON_GPU, "inside a loop over"),
        (
            small(),
            {"conv1": lambda s: s.implicit_gemm((16, 16), 8, precision="tf32")},
            ON_GPU,
            "may not",
        ),
        (small(), {"relu": tiled}, {}, "this layer has 0"),
        (small(), {"conv2": tiled}, {}, "conv1"),
        (small(), {"conv1": lambda s: None}, {}, "NoneType"),
        (small(), {"conv1": lambda s: s.stage_input()}, ON_GPU, "for the CPU"),
    ],
)
def test_what_has_no_schedule_is_refused_by_name(graph, schedules, options, reason):
    with pytest.raises(tc.Error, match=reason):
        tc.compile(graph, schedules=schedules, **options)


@pytest.mark.parametrize("target", [{}, ON_GPU])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "groups": 2}])
def test_the_planners_schedule_prints_as_python_that_works(target, options):
    planned = tc.compile(graph := small(**options), **target).schedule("conv1")
    assert len(planned.steps) > 2
    schedules = {"conv1": lambda s: eval(str(planned), {"s": s})}
    assert assert_matches_torch(graph, schedules=schedules, **target).schedule("conv1") == planned
    assert pickle.loads(pickle.dumps(planned)) == planned


def transposed(algorithm):
    weight = np.random.default_rng(0).normal(size=(16, 8, 4, 4))
    options = {"stride": 2, "padding": 1, "algorithm": algorithm, "name": "conv1"}
    return graph_of(lambda x: tc.conv_transpose(x, weight, **options), (1, 16, 6, 7))


def chain(shape, *kernels):
    """Each layer but the last has 48 channels. The last is called conv1."""
    rng = np.random.default_rng(0)

    def build(x):
        for number, (size, groups) in enumerate(kernels[:-1]):
            x = relu_conv(rng, x, 48, size, groups=groups, name=f"before{number}")
        return relu_conv(rng, x, 16, kernels[-1][0], name="conv1")

    return graph_of(build, shape)


def quantized():
    sample = np.random.default_rng(1).normal(size=(1, 16, 9, 11))
    return tc.quantize(small(sample.shape), [sample])


AVX2 = {"arch": "x86-64-v3", "threads": 2}
TENSOR_CORES = ON_GPU | {"precision": "float16"}
PLANNED = {
    "direct": (lambda: small(algorithm="direct"), {}, "compute_in_step"),
    "1x1": (lambda: chain((1, 1024, 5, 5), (1, 1)), {}, "cache_write"),
    "winograd": (lambda: small((1, 16, 9, 11)), {"algorithms": {"conv1": "winograd"}}, "speculate"),
    "subpixel": (lambda: transposed("subpixel"), {}, "select"),
    "col2im": (lambda: transposed("gemm_col2im"), {}, "select"),
    "int8": (quantized, AVX2, "tensorize"),
    "dynamic": (lambda: small((1, 6, "h", "w")), {}, "split_evenly"),
    "fused tiles": (lambda: chain((1, 8, 96, 96), (1, 1), (3, 48), (1, 1)), AVX2, "fuse_tiles"),
    "tensor cores": (lambda: small((1, 32, 9, 11)), TENSOR_CORES, "tensorize"),
    "shared memory": (lambda: small((1, 32, 9, 11)), ON_GPU, "pipeline"),
}


@pytest.mark.parametrize("case", PLANNED)
def test_the_planners_schedule_gives_the_planners_code(case):
    build, options, step = PLANNED[case]
    program = tc.compile(graph := build(), **options)
    schedule = program.schedule("conv1")
    assert step in [name for name, *_ in schedule.steps]
    options = {name: value for name, value in options.items() if name != "algorithms"}
    again = tc.compile(graph, schedules={"conv1": schedule}, **options)
    stage = "cuda" if "target" in options else "llvm"
    assert again.dump(stage) == program.dump(stage)
    assert str(tc.parse(text := again.dump("lower_to_loops"))) == text


def test_a_schedule_that_equals_the_planners_shares_its_kernel():
    graph = chain((1, 48, 6, 6), (3, 1), (3, 1), (3, 1), (3, 1), (1, 1))
    program = tc.compile(graph, winograd=False)
    again = tc.compile(graph, winograd=False, schedules={"before1": program.schedule("before1")})
    assert len(program.module.kernels) < len(program.module.calls)
    assert again.dump("llvm") == program.dump("llvm")


def test_equal_chains_share_their_kernel_under_schedules_that_name_their_own_nodes():
    block = (1, 1), (3, 48)
    graph = chain((1, 48, 64, 64), *block, *block, *block, (1, 1))
    program = tc.compile(graph, **AVX2)
    schedules = {f"before{n}": program.schedule(f"before{n}") for n in range(6)}
    chains = {step for s in schedules.values() for step in s.steps if step[0] == "fuse_tiles"}
    assert len(chains) > 1 and len(program.module.kernels) < len(program.module.calls)
    assert tc.compile(graph, schedules=schedules, **AVX2).dump("llvm") == program.dump("llvm")


def test_a_stored_schedule_that_does_not_fit_its_new_target_is_skipped():
    graph = small((1, 32, 9, 11))
    schedules = {"conv1": tc.compile(graph, **TENSOR_CORES).schedule("conv1")}
    stored = tc.compile(graph, schedules=schedules, **TENSOR_CORES).__getstate__()
    stored["options"]["arch"] = "sm_75"  # It has no tensor cores that tinyconv uses.
    program = tc.Program.__new__(tc.Program)
    program.__setstate__(stored)
    with pytest.warns(UserWarning, match="schedules are skipped.*may not round to float16"):
        assert tc.compare(program).ok


def test_a_fused_reduction_is_left_to_the_planner():
    program = tc.compile(graph := graph_of(lambda x: tc.softmax(x, 1, name="soft"), (8, 40)))
    assert program.schedule("soft").steps == (("auto",),)
    again = tc.compile(graph, schedules={"soft": program.schedule("soft")})
    assert again.dump("llvm") == program.dump("llvm")


@pytest.mark.parametrize("target", [{}, ON_GPU])
def test_simple_steps_serve_dynamic_sizes_and_streams(target):
    def build(x):
        weight = np.random.default_rng(0).normal(size=(20, 6, 3))
        return tc.relu(tc.conv(x, weight, padding=1, name="conv1"))

    def steps(s):
        s = s.split("o", 4).split("w", 3).reorder("w", "o", "c", "kw", "w.i", "o.i")
        return s.vectorize("o.i").unroll("w.i").parallelize("w").threads("o").pack_weights()

    graph = graph_of(build, (1, 6, "w"))
    program, planned = tc.compile(graph, schedules={"conv1": steps}, **target), tc.compile(graph)
    x = np.random.default_rng(1).normal(size=(1, 6, 23)).astype("f4")
    assert tc.compare(program, x).ok
    stream = program.stream()
    chunks = [stream.push(x[..., :10]), stream.push(x[..., 10:]), stream.flush()]
    np.testing.assert_allclose(np.concatenate(chunks, -1), planned(x), atol=1e-4)


def test_simple_steps_reach_a_dot_product():
    def steps(s):
        s = s.split("o", 8).reorder("h", "w", "o", "kh", "kw", "c", "o.i", "q")
        return s.stage_input("h").pack_weights().tensorize("dot", "q").vectorize("o.i")

    program = tc.compile(quantized(), schedules={"conv1": steps}, checked=True, **AVX2)
    assert "pmadd" in program.dump("llvm") and tc.compare(program).ok


def test_a_peeled_loop_around_the_sum_reads_back():
    def steps(s):
        return s.split("w", 3).split("o", 3).vectorize("o.i").unroll("w.i").parallelize("h")

    text = assert_matches_torch(small(), schedules={"conv1": steps}).dump()
    assert str(tc.parse(text)) == text


def test_a_plane_that_a_remainder_leaves_out_is_still_filled():
    graph = graph_of(lambda x: tc.max_pool(-tc.exp(x), 3, 2, name="pool"), (1, 4, 9, 9))

    def steps(s):
        return s.split("kh", 2).rfactor("kh").rfactor("kh.i").cache_write("kw", "part")

    assert_matches_torch(graph, schedules={"pool": steps})


def test_a_result_is_never_computed_only_in_part():
    def build(x):
        first = relu_conv(rng, x, 8, name="a")
        return first, relu_conv(rng, relu_conv(rng, first, 8, name="b"), 8, stride=2, name="c")

    def steps(s):
        s = s.select("a.direct").select("b.direct").select("c.direct")
        s = s.fuse_tiles("a.direct", "b.direct", "c.direct").reorder("sum_1.h", "sum_1.o")
        return s.compute_at("y", "sum_1.h").compute_at("sum_1", "fused.h")

    rng = np.random.default_rng(0)
    with pytest.raises(tc.ScheduleError, match="before the result y is placed in it"):
        tc.compile(graph_of(build, (1, 8, 8, 8)), schedules={"c": steps})


@pytest.mark.parametrize(
    "follow",
    [
        lambda x, y: tc.avg_pool(y, 2),
        lambda x, y: tc.group_norm(y, 4),
        lambda x, y: tc.conv(x, np.ones((16, 16, 1, 1)) + np.eye(16)[..., None, None]) * y,
    ],
    ids=["shared sum", "chain", "repeat"],
)
def test_every_layer_can_have_its_planned_schedule_at_once(follow):
    weight = np.ones((16, 16, 1, 1)) + np.eye(16)[..., None, None]
    graph = graph_of(lambda x: follow(x, tc.conv(x, weight, name="first")), (1, 16, 64, 64))
    program = tc.compile(graph, **AVX2)
    schedules = {layer: program.schedule(layer) for layer in list(graph.kinds)[1:3]}
    assert tc.compile(graph, schedules=schedules, **AVX2).dump("llvm") == program.dump("llvm")


def test_a_misspelt_step_is_refused_before_it_has_a_layer():
    with pytest.raises(TypeError, match="iner"):
        tc.Schedule().split("o", 4, iner="z")


def test_factoring_a_maximum_takes_the_maximum_of_its_parts():
    graph = graph_of(lambda x: tc.max_pool(x, 3, 2, name="pool"), (1, 4, 9, 9))
    assert_matches_torch(graph, schedules={"pool": lambda s: s.rfactor("kh")})


@pytest.mark.parametrize(
    ("dropped", "reason"),
    [
        ('tensorize("mma"', "must be written by threads"),
        ('narrow("sum_rows"', "no instruction of this target's tensor cores"),
        ('bind("thread", "y.thread"', "must be declared inside the threads' loops"),
        ('bind("block"', "outermost loop of each nest must be over blocks"),
    ],
)
def test_a_kernel_that_a_gpu_would_run_wrongly_is_refused(dropped, reason):
    graph = small((1, 32, 9, 11))
    lines = str(tc.compile(graph, **TENSOR_CORES).schedule("conv1")).splitlines()
    text = "\n".join(line for line in lines if dropped not in line)
    with pytest.raises(tc.ScheduleError, match=reason):
        tc.compile(graph, schedules={"conv1": lambda s: eval(text, {"s": s})}, **TENSOR_CORES)


def test_a_long_sum_stays_accurate():
    graph = graph_of(lambda x: tc.sum(x, 1, name="total"), (2, 1_000_000))
    x = np.full((2, 1_000_000), 0.1, "float32")
    got = tc.compile(graph, schedules={"total": lambda s: s})(x)
    np.testing.assert_allclose(got, x.sum(1, "float64"), rtol=1e-6)
