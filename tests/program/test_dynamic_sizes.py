"""One program at many sizes, against torch."""

import math
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.helpers import ARCHES, Lambda, assert_close, export_onnx, graph_of, relu_conv
from tests.passes.cpu.test_depth_first import every_chain_fused
from tinyconv.compiler import compiling
from tinyconv.ir.graph import Network
from tinyconv.passes.loop import vectorize

IMAGE = ("n", 3, "h", "w")


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.up, self.last = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv2d(32, 2, 1)

    def forward(self, x):
        skip = self.down(x).relu()
        y = self.up(self.middle(functional.max_pool2d(skip, 2)).relu())
        return self.last(torch.cat([skip, y], 1))


@cache
def unet():
    torch.manual_seed(0)
    module = UNet().eval().requires_grad_(False)
    graph = tc.from_torch(module, torch.randn(1, 3, 28, 28), shapes=[IMAGE])
    return module, tc.compile(graph, checked=True)


@pytest.mark.parametrize(
    "shape", [(1, 28, 28), (3, 2, 2), (1, 2, 130), (0, 6, 4), (2, 280, 282)], ids=str
)
def test_every_size_runs_and_none_compiles(shape, monkeypatch):
    (module, program), x = unet(), torch.randn(shape[0], 3, *shape[1:])
    monkeypatch.setattr(compiling, "run_passes", None)
    assert program(x).shape == module(x).shape
    assert_close(program(x), module(x))


def test_it_is_the_same_fast_code(rng):
    def network(x):
        x = relu_conv(rng, relu_conv(rng, x, 32, 3), 32, 3)
        x = relu_conv(rng, relu_conv(rng, relu_conv(rng, x, 96), 96, 3, groups=96), 16)
        return tc.conv_transpose(x, rng.normal(size=(16, 8, 4, 4)), stride=2, padding=1)

    program = tc.compile(graph_of(network, IMAGE), arch="x86-64-v3", threads=2)
    assert "algorithm='winograd'" in program.dump("plan_conv")
    assert "algorithm='subpixel'" in program.dump("plan_transposed")
    assert any(node.is_fused_tile for node in program.ir("fuse_bands").nodes)


@pytest.mark.parametrize("arch", [None, "x86-64-v3", "x86-64-v2"])
def test_the_ends_of_rows_are_masked_where_the_target_can(arch, rng):
    weight, name = rng.normal(size=(3, 3, 3)), "llvm.masked.store"
    graph = graph_of(lambda x: tc.max_pool(tc.conv(x, weight, padding=1), 3, 1, 1), (1, 3, "t"))
    program = tc.compile(graph, arch=arch, checked=True)
    assert (name in program.dump("llvm")) == program.target.has_masks
    for length in range(1, 70) if program.backend.is_runnable else ():
        x = torch.randn(1, 3, length, dtype=torch.float64)
        wanted = functional.conv1d(x, torch.tensor(weight), padding=1)
        assert_close(program(x), functional.max_pool1d(wanted, 3, 1, 1))


def test_bounds_checks_see_each_lane_of_a_mask(monkeypatch):
    def one_too_many(store, lane):
        masked = original(store, lane)
        return replace(masked, guard=tuple(c.slack + 1 >= 0 for c in masked.guard))

    original = vectorize._masked
    monkeypatch.setattr(vectorize, "_masked", one_too_many)
    program = tc.compile(graph_of(tc.relu, ("t",)), checked=True)
    if not program.target.has_masks:
        pytest.skip("this processor has no masks")
    with pytest.raises(tc.CompilerError, match="outside"):
        program(np.arange(21.0))


def test_ports_show_the_names():
    _, program = unet()
    assert (program.inputs[0].shape, program.outputs[0].shape) == (IMAGE, ("n", 2, "h", "w"))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (
            (1, 3, 27, 28),
            "concat 'cat' cannot take n=1, h=27, w=28: .* work are n=1, h=26 or 28, w=28",
        ),
        ((1, 3, 1, 8), "max_pool .* cannot take n=1, h=1, w=8: .* h=2"),
        ((1, 4, 8, 8), r"has shape \(1, 4, 8, 8\), but the program was built for \(n, 3, h, w\)"),
        ((3, 8, 8), "was built for"),
    ],
)
def test_a_misfit_names_the_node_and_the_nearest_sizes(shape, message):
    module, program = unet()
    with pytest.raises(tc.InputError, match=message):
        program(torch.randn(shape))
    assert_close(program(x := torch.randn(1, 3, 4, 6)), module(x))


@pytest.mark.parametrize("side", [1 << 17, 1 << 29])
def test_a_call_too_large_for_memory_is_refused_before_any_copy(side):
    module, program = unet()
    with pytest.raises(tc.LimitError):
        program(np.broadcast_to(np.float32(1), (1, 3, side, side)))
    assert_close(program(x := torch.randn(1, 3, 4, 6)), module(x))


def test_one_name_is_one_size(rng):
    program = tc.compile(graph_of(lambda a, b: a @ b, ("m", "k"), ("k", 5)))
    a, b = rng.normal(size=(7, 300)), rng.normal(size=(300, 5))
    assert_close(program(a, b), a @ b)
    with pytest.raises(tc.InputError, match=r"'x1' has shape .* where k=300"):
        program(a, b[1:])


def test_sizes_go_where_an_int_would():
    def network(x):
        n, c, h, w = x.shape
        y = tc.pad(x[:, :, : h // 2], (0, w - 1))
        return tc.reshape(y, (n, c * (h // 2), -1)) / w, tc.interpolate(
            x, (h + 1, 2 * w), mode="bilinear"
        )

    program = tc.compile(graph_of(network, IMAGE))
    assert program.outputs[0].shape == ("n", "3*(h//2)", "2*w - 1")
    flat, resized = program(x := torch.randn(2, 3, 7, 5))
    assert_close(flat, functional.pad(x[:, :, :3], (0, 4)).reshape(2, 9, 9) / 5)
    assert_close(resized, functional.interpolate(x, (8, 10), mode="bilinear"))


def test_a_long_sum_stays_accurate(rng):
    program = tc.compile(graph_of(lambda x: tc.mean(x, 2), (1, 3, "t")), typical={"t": 16})
    x = rng.uniform(1, 2, (1, 3, 3_000_000)).astype("f4")
    assert_close(program(x), x.mean(2, "f8"), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x[..., :1],
        lambda x: functional.max_pool2d(x, 2, 2, 1, ceil_mode=True).flatten(1),
        lambda x: torch.cat([x[:, 3:], x], 1),
        lambda x: functional.adaptive_avg_pool2d(x, 3),
        lambda x: functional.max_pool1d(x.flatten(2), 3, 2, 1),
        lambda x: functional.pad(y := functional.pad(x, (2, 0))[..., :-2], (0, -y.shape[-1] % 4)),
        lambda x: (
            x[..., ::2].reshape(x.shape[0] * 3 * math.ceil(x.shape[3] / 2), -1).T.reshape(-1, 3)
        ),
    ],
)
def test_modules_take_sizes_unlike_the_examples(function):
    program = tc.compile(tc.from_torch(Lambda(function), torch.randn(1, 3, 8, 5), shapes=[IMAGE]))
    for shape in [(2, 3, 7, 6), (1, 3, 1, 1), (1, 3, 12, 9)]:
        assert_close(program(x := torch.randn(shape)), function(x))


def test_a_branch_on_a_size_holds_only_on_its_side():
    module = Lambda(lambda x: x * 2 if x.shape[-1] > 4 else x + 1)
    program = tc.compile(tc.from_torch(module, torch.randn(8), shapes=[("t",)]))
    assert_close(program(x := torch.randn(5)), 2 * x)
    with pytest.raises(tc.InputError, match=r"test_dynamic_sizes.py, line .* t=5"):
        program(torch.randn(4))


def test_a_size_that_torch_turns_into_a_number_is_checked():
    module = Lambda(lambda x: functional.interpolate(x, scale_factor=0.5, mode="area"))
    program = tc.compile(tc.from_torch(module, torch.randn(1, 2, 8), shapes=[(1, 2, "t")]))
    assert_close(program(x := torch.randn(1, 2, 9)), module(x))
    with pytest.raises(tc.InputError, match="t=9"):
        program(torch.randn(1, 2, 12))


def test_a_size_that_the_module_fixes_is_reported():
    with pytest.warns(UserWarning, match="'t' is fixed, since the module takes only 5"):
        graph = tc.from_torch(nn.Linear(5, 2), torch.randn(2, 3, 5), shapes=[("n", 3, "t")])
    assert graph.inputs[0].shape == ("n", 3, 5)


def test_an_exported_program_keeps_its_dynamic_dimensions():
    module, free = nn.Conv1d(3, 4, 3).requires_grad_(False), torch.export.Dim.AUTO
    exported = torch.export.export(
        module, (torch.randn(2, 3, 9),), dynamic_shapes=[{0: free, 2: free}]
    )
    program = tc.compile(tc.from_torch(exported))
    assert_close(program(x := torch.randn(1, 3, 40)), module(x))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_with_the_shape_arithmetic_that_exporters_write(dynamo):
    conv = nn.Conv2d(3, 8, 3, 2, 1).requires_grad_(False)

    def forward(x):
        y = conv(x)
        n, c, h, w = y.shape
        y = y.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w)
        return functional.interpolate(y, size=x.shape[2:], mode="bilinear").flatten(2)

    (module := Lambda(forward)).conv = conv
    axes = {"x": {0: "n", 2: "h", 3: "w"}}
    example = (torch.randn(2, 3, 8, 10),)
    free = {"dynamic_shapes": [(axes["x"],)]} if dynamo else {"dynamic_axes": axes}
    model = export_onnx(module, example, dynamo, input_names=["x"], **free)
    program = tc.compile(tc.from_onnx(model))
    for shape in [(1, 3, 13, 7), (3, 3, 20, 4)]:
        assert_close(program(x := torch.randn(shape)), forward(x))


def pad_as_tensorflow(x, kernel=3, stride=2):
    def total(size):
        if torch.is_tensor(size):  # as it is for the tracing exporter
            return torch.clamp(((size / stride).ceil() - 1) * stride + kernel - size, min=0)
        return max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)

    pads = [part for n in map(total, x.shape[:1:-1]) for part in (n // 2, n - n // 2)]
    return functional.pad(x, pads)


@pytest.mark.parametrize("route", ["torch", "onnx"])
def test_padding_that_depends_on_the_size_keeps_sizes_short(route):
    layers = [Lambda(pad_as_tensorflow), nn.Conv2d(3, 3, 3, 2)] * 5
    module, example = nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 3, 64, 96)
    if route == "torch":
        graph = tc.from_torch(module, example, shapes=[IMAGE])
    else:
        axes = {"x": {0: "n", 2: "h", 3: "w"}}
        graph = tc.from_onnx(export_onnx(module, (example,), input_names=["x"], dynamic_axes=axes))
    program = tc.compile(graph)
    assert program.outputs[0].shape == ("n", 3, "(h + 31)//32", "(w + 31)//32")
    for shape in [(1, 3, 1, 33), (2, 3, 70, 64)]:
        assert_close(program(x := torch.randn(shape)), module(x))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("arguments", "length"), [((20, 1, 1, 2, 1), 2), ((16, 16, 2, 2, 1, 0, 1, True, 2), 1)]
)
def test_a_phase_can_be_empty_at_the_typical_size(arguments, length, target):
    module = nn.Sequential(nn.ConvTranspose2d(*arguments)).requires_grad_(False)
    example = torch.randn(1, arguments[0], length, length)
    graph = tc.from_torch(module, example, shapes=[(1, arguments[0], "h", "w")])
    program = tc.compile(graph, target=target, emulate=target == "cuda")
    for x in (example, torch.randn(1, arguments[0], 3, 20)):
        assert_close(program(x), module(x))
    assert target == "cuda" or program.profile(seconds=0.01).kernels


def test_a_cuda_product_whose_result_ends_in_the_open_batch():
    def attention(x):
        return tc.softmax(tc.permute(x, (0, 2, 1)) @ x, -1) @ tc.permute(x, (0, 2, 1))

    options = {"target": "cuda", "emulate": True, "layout": "NHWC", "typical": {"n": 2, "t": 40}}
    program = tc.compile(graph_of(attention, ("n", 20, "t")), **options)
    assert_close(program(x := torch.randn(3, 20, 12)), (x.mT @ x).softmax(-1) @ x.mT)


def test_a_size_that_only_torch_refuses():
    graph = tc.from_torch(nn.AvgPool3d(3, 2, 1), torch.randn(1, 4, 4, 4), shapes=[(1, "d", 4, 4)])
    with pytest.raises(tc.InputError, match=r"smaller than its kernel; .* d=3"):
        tc.compile(graph)(torch.randn(1, 2, 4, 4))


def test_a_weight_fixes_the_channels(rng):
    with pytest.raises(tc.GraphError, match="the weight fixes it; give 3"):
        graph_of(lambda x: tc.conv(x, rng.normal(size=(4, 3, 1))), (1, "c", 9))
    graph = tc.from_torch(nn.Conv1d(3, 4, 1), torch.randn(2, 3, 9), shapes=[("n", "c", "t")])
    assert graph.inputs[0].shape == ("n", 3, "t")


@pytest.mark.parametrize(
    ("typical", "message"),
    [({"q": 3}, "the dynamic sizes are 'n', 'h', 'w'"), ({"h": 0}, "'h'"), (5, "dict")],
)
def test_bad_typical_sizes(typical, message):
    with pytest.raises(tc.GraphError, match=message):
        tc.compile(graph_of(tc.relu, IMAGE), typical=typical)


def test_every_tool_works(tmp_path):
    module, program = unet()
    x = torch.randn(2, 3, 6, 10)
    assert tc.compare(program).ok and tc.compare(program, x).ok
    for stage in program.stages:
        assert program.dump(stage, kernel="middle")
        if isinstance(program.ir(stage), Network) or stage in ("lower_to_loops", "peel"):
            assert_close(program.run_stage(stage, x), module(x))
    assert_close(program.intermediate("down", x), module.down(x))
    assert program.diff("tile") and program.profile(x, seconds=0.01).kernels
    assert "28" in str(tc.summary(program.graph))
    program.report(tmp_path / "page.html", x)
    assert_close(pickle.loads(pickle.dumps(program))(x), module(x))


def test_a_users_pass_sees_the_sizes(rng):
    def halve(network):
        def rule(rewriter, node):
            if isinstance(node.op, tc.ops.Elementwise):
                (x,) = rewriter.operands(node)
                return rewriter.add(tc.ops.Flip((0,)), x)

        return tc.rewrite(network, rule)

    program = tc.compile(graph_of(tc.relu, ("t",)), passes=[halve])
    assert_close(program(x := rng.normal(size=11)), x[::-1])


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_name_is_only_text(target, rng):
    name, weight = 'a" */ %x\n#error', rng.normal(size=(4, 2, 3))
    graph = graph_of(lambda x: tc.conv(x, weight, padding=1), ("past", 2, name))
    program = tc.compile(graph, target=target, emulate=target == "cuda")
    assert tc.compare(program).ok
    stream, x = program.stream(), rng.normal(size=(2, 2, 9))
    assert_close(np.concatenate([stream.push(x), stream.flush()], 2), program(x))


@pytest.mark.parametrize(
    ("nodes", "length"),
    [
        ("d = Sub(h, w) n = Abs(d)", lambda h, w: abs(h - w)),
        ("n = ReduceSum(shape)", lambda h, w: h + w),
        ("n = ReduceMin(shape)", min),
        ("n = ReduceMax(shape)", max),
        (
            "a = Cast<to=1>(h) b = Cast<to=1>(w) r = Reciprocal(b) q = Mul(a, r) n = Cast<to=7>(q)",
            lambda h, w: h // w,
        ),
    ],
)
def test_onnx_arithmetic_on_sizes(nodes, length, rng):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        sizes (float[height, width] x) => (float[?] y)
        <int64[1] zero = {{0}}, int64[1] all = {{-1}}> {{
            shape = Shape(x) h, w = Split(shape) {nodes}
            flat = Reshape(x, all) y = Slice(flat, zero, n)
        }}""")
    program = tc.compile(tc.from_onnx(model))
    for shape in [(11, 4), (3, 8), (40, 2)]:
        x = rng.normal(size=shape)
        assert_close(program(x), x.ravel()[: length(*shape)])


@pytest.mark.parametrize("target", [{}, {"target": "cuda", "emulate": True}])
def test_a_layer_can_read_only_padding(target, rng):
    weight, bias = rng.normal(size=(8, 2, 1)), rng.normal(size=8)
    graph = graph_of(lambda x: tc.conv(x, weight, bias, stride=5, padding=1, groups=2), ("n", 4, 2))
    got = tc.compile(graph, **target)(rng.normal(size=(3, 4, 2)))
    assert_close(got, np.broadcast_to(bias[:, None], (3, 8, 1)))


def test_a_fused_tile_can_lie_wholly_in_the_padding(rng):
    weights = rng.normal(size=(96, 16, 1, 1)), rng.normal(size=(96, 1, 3, 3))

    def network(x, ops=tc, weights=weights):
        conv = getattr(ops, "conv2d", tc.conv)
        return conv(ops.relu(conv(x, weights[0])), weights[1], padding=(30, 70), groups=96)

    graph = graph_of(network, (1, 16, "h", "w"))
    typical = {"h": 200, "w": 400}
    with every_chain_fused():  # at Zen 4's prices, the layers get tiles that no fusion suits
        program = tc.compile(graph, arch=ARCHES[-1], checked=True, threads=2, typical=typical)
    assert any(node.is_fused_tile for node in program.ir("fuse_bands").nodes)
    for shape in [(1, 1), (9, 130), (70, 3)]:
        x = torch.randn(1, 16, *shape, dtype=torch.float64)
        assert_close(program(x), network(x, functional, list(map(torch.tensor, weights))))


def test_a_fused_tile_before_a_winograd_tile():
    middle = nn.Conv1d(48, 48, 3, padding=1)
    module = nn.Sequential(nn.Conv1d(8, 48, 1), nn.ReLU(), middle, nn.ELU(), nn.Conv1d(48, 8, 1))
    graph = tc.from_torch(module.requires_grad_(False), torch.randn(1, 8, 9), shapes=[(1, 8, "t")])
    program = tc.compile(graph, typical={"t": 3000}, threads=2, checked=True)
    for length in (1, 80, 1001):
        assert_close(program(x := torch.randn(1, 8, length)), module(x))
