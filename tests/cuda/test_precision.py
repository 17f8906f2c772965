"""Layers on tensor cores: what they compute, and how `compare` and the profile judge them."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.compiler.test_user_passes import Own, applied
from tests.cuda.stub import Driver
from tests.fuzzing.cuda import random_tilings
from tests.helpers import (
    ALGORITHMS,
    LAYOUTS,
    as_tensors,
    assert_close,
    export_onnx,
    graph_of,
    slow_except,
    small_integers,
)
from tests.test_cases import add_reported, read_cases
from tinyconv.codegen.cuda import expressions
from tinyconv.runtime.cuda import nvrtc, timing
from tinyconv.runtime.peak import Roofs
from tinyconv.tools.analysis import precision as planned
from tinyconv.tools.analysis import profiling
from tinyconv.tools.analysis.differences import relative_error

BITS = {"tf32": 11, "float16": 11, "bfloat16": 8}
each_precision = pytest.mark.parametrize("precision", BITS)


def rounded(x, precision):
    """For values of ordinary size."""
    fraction, exponent = np.frexp(np.asarray(x, np.float32).astype(float))
    steps = np.abs(fraction) * 2 ** BITS[precision]
    whole = np.floor(steps + 0.5) if precision == "tf32" else np.rint(steps)
    return np.ldexp(np.copysign(whole, fraction), exponent - BITS[precision])


@pytest.fixture
def narrow(compile_cuda):
    """Compiles onto tensor cores whatever can go there, however small."""

    def build(graph, precision, seed=0, **options):
        with random_tilings(seed):
            program = compile_cuda(graph, precision=precision, **options)
        assert planned.rounded_products(program)
        return program

    return build


@pytest.mark.parametrize(
    "choice",
    slow_except(
        [f"{op} {algorithm} {precision}" for op, algorithm in ALGORITHMS for precision in BITS],
        "conv direct tf32",
        "conv_transpose subpixel bfloat16",
    ),
)
def test_reported_faults(choice, narrow, rng):
    """Small integers are exact in every format."""
    (op, algorithm, precision), graph = choice.split(), tc.Graph()
    cases = [c for c in read_cases("reported.jsonl") if (c["op"], c["expect"]) == (op, "match")]
    pairs = [(case, layout) for case in cases for layout in LAYOUTS]
    arrays = [add_reported(graph, case, algorithm, layout, rng) for case, layout in pairs]
    results = narrow(graph, precision)(*(x for x, _ in arrays))
    for (case, layout), (_, want), got in zip(pairs, arrays, results, strict=True):
        np.testing.assert_array_equal(got, want, f"{case['id']} in {layout}")


# Ours, torch's, and the shapes of the operands.
LAYERS = [
    (partial(tc.conv, padding=1), partial(torch.conv2d, padding=1), (2, 19, 7, 6), (35, 19, 3, 3)),
    (partial(tc.conv, groups=2), partial(torch.conv1d, groups=2), (1, 64, 50), (48, 32, 2)),
    (
        partial(tc.conv_transpose, stride=2, algorithm="subpixel"),
        partial(torch.conv_transpose2d, stride=2),
        (1, 32, 6, 7),
        (32, 24, 4, 4),
    ),
    (tc.linear, functional.linear, (37, 80), (41, 80)),
    (tc.matmul, torch.matmul, (2, 33, 48), (2, 48, 24)),
]


@each_precision
@pytest.mark.parametrize("constant", [True, False], ids=["constant", "input"])
@pytest.mark.sanitize
def test_a_layer_is_torchs_on_rounded_operands(precision, constant, narrow, rng):
    graph, inputs, pairs = tc.Graph(), [], []
    for ours, theirs, *shapes in LAYERS:
        # With two bits too many, a quarter of the values are ties.
        steps = 2 ** (BITS[precision] + 1)
        arrays = [
            rng.integers(steps, 2 * steps, s) * rng.choice([-1, 1], s) / steps for s in shapes
        ]
        given = arrays[: 1 if constant else 2]
        values = [graph.input(f"x{len(inputs) + i}", x.shape) for i, x in enumerate(given)]
        graph.output(ours(*values, *arrays[len(given) :]))
        inputs += given
        operands = as_tensors(*(rounded(x, precision) for x in arrays))
        pairs.append((theirs(*operands).numpy(), theirs(*as_tensors(*arrays)).numpy()))

    program = narrow(graph, precision)
    outputs = tc.compare(program, *inputs).outputs
    for got, (want, exact), output in zip(program(*inputs), pairs, outputs, strict=True):
        assert_close(got, want, 2e-6)
        assert relative_error(got, exact) > 1e-4
        assert output.bound == pytest.approx(2 * relative_error(want, exact))
        assert output.ok and output.precision == precision


@each_precision
def test_nan_and_infinity_reach_their_windows_and_no_others(precision, narrow, rng):
    weight, x = small_integers(rng, (20, 19, 3)), small_integers(rng, (2, 19, 45))
    x[0, 18, 0], x[0, 3, 20], x[1, 0, 44] = np.inf, -np.inf, np.nan
    # Rounding by adding to the bits would turn these NaNs into an infinity and a zero.
    x.view(np.uint32)[1, 5, [10, 30]] = 0x7F800001, 0x7FFFFFFF
    program = narrow(graph_of(lambda x: tc.conv(x, weight, padding=1), x.shape), precision)
    with np.errstate(invalid="ignore"):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0,), (0,), (1,)]), 3, 2)
        want = (windows[:, None] * weight[:, :, None]).sum((2, 4))
    np.testing.assert_array_equal(program(x), want)


@pytest.mark.parametrize("finish", [tc.neg, tc.tanh], ids=["seen", "hidden"])
def test_an_overflow_is_explained(finish, narrow, rng):
    """`tanh` makes the infinity an ordinary wrong number, which torch would get too."""
    weight, x = rng.normal(size=(32, 32)), rng.normal(size=(40, 32))
    weight[:, 0], x[3, 0] = 0.001 * weight[:, 0], 70_000
    graph = graph_of(lambda x: finish(tc.linear(x, weight, name="big") / 100), x.shape)
    result = tc.compare(narrow(graph, "float16"), x)
    assert not result.ok and result.outputs[0].bound < 1e-2
    assert (result.blame.stage, result.blame.node) == ("precision", "big")
    assert "An operand of big reaches 7e+04, which is infinity in float16" in str(result)
    assert tc.compare(narrow(graph, "tf32"), x).ok


def test_the_bound_follows_folded_norms_and_unrounded_operands(narrow, rng):
    """So closely that the error is half of it, even for a few numbers."""

    def norm(y):
        mean, gain = rng.normal(size=(2, y.shape[1]))
        return tc.batch_norm(y, mean, rng.uniform(0.5, 2, len(gain)), gain * (gain > -1))

    def network(x):
        dense = norm(norm(tc.conv(x, rng.normal(size=(32, 32, 3)))))
        up = tc.conv_transpose(x, rng.normal(size=(32, 24, 1)), groups=2, algorithm="subpixel")
        shared = tc.conv(x, rng.normal(size=(32, 32, 1)))
        with_threads = norm(tc.conv(x, rng.normal(size=(32, 1, 3)), groups=32))
        results = dense, norm(up), norm(shared) + shared, with_threads
        wide = tc.linear(tc.cast(x, "float64"), rng.normal(size=(16, 40)))
        return *(y[0, :, 0] for y in results), wide

    result = tc.compare(narrow(graph_of(network, (1, 32, 40)), "bfloat16"))
    *outputs, wide = result.outputs
    assert [o.error / o.bound for o in outputs] == pytest.approx([0.5] * 4, abs=0.002)
    assert (wide.bound, wide.precision) == (1e-4, None)
    assert str(result).count("for bfloat16\n") == 4 and "the same 4 products" in str(result)


def test_the_bound_tells_the_two_products_of_attention_apart(compile_cuda):
    graph = graph_of(tc.scaled_dot_product_attention, (1, 24, 32), (1, 24, 32), (1, 24, 1))
    with random_tilings(0, lambda formula: formula.shape[-1] > 1):
        program = compile_cuda(graph, precision="bfloat16")
    assert sum(product.weight for product in planned.rounded_products(program).values()) == 1
    (output,) = tc.compare(program).outputs
    assert output.error / output.bound == pytest.approx(0.5, abs=0.002)


def test_another_reference_does_not_widen_the_bound(narrow, rng):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh()).eval(), torch.randn(40, 32)
    for graph in (tc.from_onnx(export_onnx(model, (x,))), tc.from_torch(model, x)):
        program = narrow(graph, "bfloat16")
        assert (result := tc.compare(program, x)).ok and result.error > 1e-3
    wrong = tc.compare(program, x, reference=lambda x: 1.05 * model(x))
    assert wrong.blame.stage == "reference" and wrong.outputs[0].bound == result.outputs[0].bound


def test_an_op_of_the_users_own_needs_only_their_reference(narrow, rng):
    weight, double = rng.normal(size=(32, 32)).astype("f4"), Own(lambda x, *at: x[at] + x[at])
    program = narrow(graph_of(lambda x: applied(double, tc.linear(x, weight)), (40, 32)), "tf32")
    result = tc.compare(program, reference=lambda x: 2 * x @ torch.tensor(weight).to(x).T)
    assert result.ok and result.error > 1e-4


@pytest.fixture
def three_layers(rng):
    def network(x):
        for name, activation in (("first", tc.relu), ("second", tc.tanh), ("third", tc.neg)):
            x = activation(tc.conv(x, rng.normal(size=(32, 32, 3)) / 7, padding=1, name=name))
        return x

    return graph_of(network, (1, 32, 40))


@each_precision
def test_every_stage_runs_within_the_bound(precision, three_layers, narrow):
    program = narrow(three_layers, precision)
    (x,), bound = program.sample_inputs(), tc.compare(program).outputs[0].bound
    exact = program.run_stage("graph", x)
    for stage in program.stages[1:]:
        allowed = bound if planned.may_round(program, stage) else 2e-5
        assert_close(program.run_stage(stage, x), exact, allowed)


def test_blame_passes_over_rounding_to_a_fault(three_layers, narrow, monkeypatch):
    honest = expressions.Expressions.value
    monkeypatch.setattr(
        expressions.Expressions, "value", lambda *a, **k: honest(*a, **k).replace("tanh", "sin")
    )
    blame = tc.compare(narrow(three_layers, "bfloat16")).blame
    assert blame.stage == "cuda" and "second" in blame.layers


def test_a_fault_that_only_fails_together_with_rounding_is_blamed(three_layers, narrow):
    bound = tc.compare(narrow(three_layers, "bfloat16")).outputs[0].bound

    def nudge(network):
        def rule(rewriter, node):
            if node.name == "neg":
                scale = rewriter.constant(np.array(-1 - 0.98 * bound, "f4"), "scale")
                product = tc.ops.Elementwise("mul")
                return replace(node, op=product, inputs=(*node.inputs, scale.name))

        return tc.rewrite(network, rule)

    blame = tc.compare(narrow(three_layers, "bfloat16", passes=[nudge])).blame
    assert (blame.stage, blame.node) == ("nudge", "neg")


@pytest.fixture
def mixed(rng):
    def network(x):
        y = tc.conv(x, rng.normal(size=(128, 128, 3, 3)), name="dense")
        return tc.conv(y, rng.normal(size=(128, 1, 3, 3)), groups=128, name="depthwise")

    return graph_of(network, (8, 128, 30, 30))


def test_a_profile_holds_each_kernel_to_its_own_peak(mixed, monkeypatch, tmp_path):
    program = tc.compile(mixed, target="cuda", arch="sm_80", precision="tf32")
    count = len(program.module.calls)
    monkeypatch.setattr(program.backend, "time_kernels", lambda x: ([1e-4] * count, 1e-3))
    monkeypatch.setattr(profiling, "measure_roofs", lambda *_: Roofs(2e13, 1e12))
    monkeypatch.setattr(timing, "tensor_core_rate", lambda gpu: 1e14)
    profile = program.profile(seconds=0)
    dense, depthwise = (kernel for kernel in profile.kernels if kernel.multiply_adds)
    assert (dense.precision, depthwise.precision) == ("tf32", None)
    assert dense.peak_fraction == pytest.approx(dense.gflops / 1e5)
    assert depthwise.peak_fraction == pytest.approx(depthwise.gflops / 2e4)
    assert 1 <= dense.multiply_adds / tc.summary(mixed)["dense"].multiply_adds < 1.1
    total = next(line for line in str(profile).splitlines() if line.strip().startswith("total"))
    assert f" {(dense.peak_fraction + depthwise.peak_fraction) / count:.0%} " in total
    assert "1 of 2 run on tensor cores" in str(profile) and "100 TFLOP/s" in str(profile)
    monkeypatch.setattr("tinyconv.tools.report.page.PROFILE_SECONDS", 0)
    page = program.report(tmp_path / "page.html").path.read_text(encoding="utf-8")
    assert "tensor cores, 100 TFLOP/s" in page and "peak, 20 TFLOP/s" in page


@pytest.mark.skipif(not nvrtc.is_available(), reason="torch was built without CUDA")
@pytest.mark.parametrize(("precision", "terms"), [("tf32", 8), ("float16", 16), ("bfloat16", 16)])
def test_the_probe_of_tensor_cores_compiles_and_counts(precision, terms, monkeypatch):
    gpu = tc.compile(graph_of(tc.relu, (1,)), target="cuda", arch="sm_80", precision=precision)
    driver = Driver(monkeypatch)
    rate = timing.tensor_core_rate.__wrapped__(gpu.target, "cpu")
    each = 2 * math.prod((16, 8, terms)) * timing.CHAINS * timing.TENSOR_STEPS
    assert rate == pytest.approx(driver.launched[0][0].numel() / 32 * each / 1e-3)


@each_precision
def test_a_profile_on_the_device(precision, mixed, on_gpu):
    if not on_gpu:
        pytest.skip("needs --gpu")
    profile = tc.compile(mixed, target="cuda", precision=precision).profile(seconds=0)
    assert any(kernel.precision == precision for kernel in profile.kernels)
    assert all(kernel.peak_fraction < 1 for kernel in profile.kernels)
    assert 0.9 < profile.tensor_flops / profile.roofs.flops < 40
