"""Quantised graphs: their two ops, the integer kernels between them, files and `tc.quantize`."""

import logging
import pickle
from functools import cache

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession, SessionOptions, quantization
from torch import nn

import tinyconv as tc
from tests.fuzzing.quantized import Quantized
from tests.fuzzing.sizes import CUDA
from tests.helpers import ARCHES, Lambda, export_onnx, graph_of, labels, slow_except
from tests.runtime.cpu.test_export import HAS_ARM_TOOLS, run_exported
from tinyconv.passes.algorithms.toom_cook import WHOLE_POINTS, whole_matrices
from tinyconv.runtime.cpu.host import host_cpu

needs_arm = pytest.mark.skipif(not HAS_ARM_TOOLS, reason="see .ci/run")


@pytest.mark.parametrize("options", [{}, CUDA], ids=["cpu", "cuda"])
def test_the_two_ops_round_to_even_and_saturate(options):
    def both(x):
        cells = tc.quantize_linear(x, [0.5, 2], [3, -128], "int8", axis=0)
        return (
            tc.quantize_linear(x, 0.5, 3),
            cells,
            tc.dequantize_linear(cells, [1, 2], [3, 0], axis=0),
        )

    x = np.float32([[0.25, 0.75, -0.25, 1e30, -np.inf, np.nan], [1, 3, 5, 600, -3, np.inf]])
    unsigned, signed, real = tc.compile(graph_of(both, x.shape), **options)(x)
    assert unsigned.tolist() == [[3, 5, 3, 255, 0, 0], [5, 9, 13, 255, 0, 255]]
    assert signed.tolist() == [[3, 5, 3, 127, -128, -128], [-128, -126, -126, 127, -128, 127]]
    assert real.tolist() == ((signed.astype(int) - [[3], [0]]) * [[1], [2]]).tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: tc.quantize_linear(x, [1, 2], 0), "give one number, or name its axis"),
        (lambda x: tc.quantize_linear(x, [1, 2], 0, axis=1), r"needs \(3,\)"),
        (lambda x: tc.quantize_linear(x, 1, -1), "uint8 cannot hold -1"),
        (lambda x: tc.quantize_linear(x, 1, 0, "int32"), "choose an integer of 8 or 16 bits"),
        (lambda x: tc.dequantize_linear(x, 1, 0), "an integer dtype that int32 holds"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(tc.Error, match=message):
        graph_of(mistake, (2, 3))


@pytest.mark.parametrize("products", WHOLE_POINTS)
def test_the_whole_matrices_convolve(products, rng):
    for taps in range(2, products):
        maps = whole_matrices(products + 1 - taps, taps)
        data, weight, output = (np.array(m, object) for m in (maps.input, maps.weight, maps.output))
        assert all(cell.denominator == 1 for m in (data, weight, output) for cell in m.flat)
        x, w = rng.integers(0, 256, products), rng.integers(-128, 128, taps)
        assert list(output @ (weight @ w * (data @ x))) == list(maps.divisor * np.correlate(x, w))


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("channels", slow_except([64, 128], 64))
def test_sums_are_exact_at_the_ends_of_every_range(channels, arch, rng):
    """With 64 channels they just fit Winograd's 26 bits, and with 128 they would not."""
    signs = rng.choice([0, 1], (32, 1, 3, 3), p=[0.1, 0.9]) * np.ones((channels, 1, 1), int)
    weight = np.where(signs, -128, 127).astype("int8")
    x = (255 * (rng.random((1, 1, 40, 40)) < 0.9) * np.ones((channels, 1, 1))).astype("uint8")

    def layer(x):
        cells = tc.dequantize_linear(x.graph.constant(weight, "int8"), 1, 0)
        return tc.conv(tc.dequantize_linear(x, 1, 0), cells, padding=1)

    program = tc.compile(graph_of(layer, x.shape, dtype="uint8"), arch=arch)
    want = torch.conv2d(torch.tensor(x).double(), torch.tensor(weight).double(), padding=1)
    assert np.array_equal(program(x), want.float())
    assert channels > 64 or "spectrum" in labels(program, "lower_conv")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU6(), nn.Conv2d(32, 32, 1))
        self.depthwise, self.up = (
            nn.Conv2d(32, 32, 3, 1, 1, groups=32),
            nn.ConvTranspose2d(32, 16, 2, 2),
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 40))

    def forward(self, x):
        skip = self.stem(x)
        y = torch.max_pool2d(skip, 2)
        y = self.up(self.depthwise(self.body(y) + y).relu())
        joined = torch.cat([skip, y], 1)
        return self.head(joined), joined


@cache
def block():
    torch.manual_seed(0)
    return Block().eval().requires_grad_(False), torch.randn(6, 1, 3, 48, 48)


@cache
def quantized_block():
    module, samples = block()
    return tc.quantize(tc.from_torch(module, samples[0]), iter(samples))


def distance(got, want):
    return np.linalg.norm(np.asarray(got) - np.asarray(want)) / np.linalg.norm(want)


def test_quantize_makes_integer_kernels_that_stay_close(tmp_path):
    (module, samples), program = block(), tc.compile(quantized_block())
    for got, want in zip(program(samples[0]), module(samples[0]), strict=True):
        assert 1e-4 < distance(got, want) < 0.03
    sums = (n for n in program.ir("fold_quantization").nodes if getattr(n.op, "bits", None))
    dtypes = {node.layer: node.type.dtype for node in sums}
    assert dtypes["body.0"] == "int32" and dtypes["depthwise"] == "float32" and len(dtypes) == 6
    assert tc.compare(pickle.loads(pickle.dumps(program)), samples[1]).ok
    assert "lose most" in program.report(tmp_path / "report.html").path.read_text()


@pytest.mark.parametrize(
    "arch",
    [
        *ARCHES[1:2],
        pytest.param("aarch64-dotprod", marks=needs_arm),
        pytest.param("aarch64", marks=[needs_arm, pytest.mark.slow]),
        pytest.param(None, id="exported"),
    ],
)
def test_every_instruction_set_gives_the_same_bits(arch, tmp_path):
    x = block()[1][0].numpy()
    program = tc.compile(quantized_block(), arch=arch)
    results = run_exported(program, tmp_path, [x], arch if "aarch" in str(arch) else None)
    assert all(map(np.array_equal, results, tc.compile(quantized_block())(x)))
    assert ("sdot" in program.dump("asm")) == (arch == "aarch64-dotprod")


@needs_arm
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_is_exact_on_arm(seed, tmp_path):
    network, arch = Quantized(seed, may_open=False), ["aarch64", *["aarch64-dotprod"] * 2][seed % 3]
    program = tc.compile(network.graph, arch=arch)
    network.check(
        lambda x: tuple(map(np.array, run_exported(program, tmp_path, [x.numpy()], arch)))
    )


def test_an_arch_says_whether_it_has_vnni():
    assert "vpdpbusd" in tc.compile(quantized_block(), arch="x86-64-v4-vnni").dump("asm")
    assert "vpdp" not in tc.compile(quantized_block(), arch="x86-64-v4").dump("asm")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("cells", slow_except(["QUInt8", "QInt8", "asymmetric"], "QUInt8"))
def test_files_from_onnx_runtimes_quantiser(form, cells, tmp_path):
    (module, samples), before, after = block(), tmp_path / "float.onnx", tmp_path / "int8.onnx"
    before.write_bytes(export_onnx(module, (samples[0],), input_names=["x"], opset_version=17))
    feeds = ({"x": x.numpy()} for x in samples)
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    kinds = quantization.QuantType
    options = {"per_channel": form == "QDQ", "quant_format": quantization.QuantFormat[form]}
    options["activation_type"] = kinds.QInt8 if cells == "QInt8" else kinds.QUInt8
    options["weight_type"] = kinds.QUInt8 if cells == "asymmetric" else kinds.QInt8
    logging.disable(logging.WARNING)
    quantization.quantize_static(before, after, reader, **options)
    logging.disable(logging.NOTSET)
    program = tc.compile(tc.from_onnx(after))
    assert sum(bool(getattr(n.op, "bits", 0)) for n in program.ir("fold_quantization").nodes) >= 5
    unsaturated = SessionOptions()  # without VNNI, ONNX Runtime's sums saturate by default
    if (form, cells) != ("QOperator", "QInt8"):  # for which it then finds no kernel
        unsaturated.add_session_config_entry("session.x64quantprecision", "1")
    wanted = InferenceSession(after, unsaturated).run(None, {"x": samples[0].numpy()})
    for got, want, exact in zip(program(samples[0]), wanted, module(samples[0]), strict=True):
        assert distance(got, want) < 0.005 and distance(got, exact) < 0.04


def test_a_dynamically_quantised_file(tmp_path, rng):
    module, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(6, 5)).eval(), torch.randn(1, 3, 8, 8)
    (before := tmp_path / "float.onnx").write_bytes(export_onnx(module, (x,), opset_version=17))
    quantization.quantize_dynamic(before, after := tmp_path / "int8.onnx")
    assert 1e-4 < distance(tc.compile(tc.from_onnx(after))(x), module(x).detach()) < 0.03


def test_torchs_fake_quantisation_becomes_integers(rng):
    weight, scales, x = (
        torch.randn(20, 8, 3, 3),
        torch.rand(20) / 50 + 0.02,
        torch.randn(1, 8, 9, 9),
    )

    def layer(x):
        zeros = torch.zeros(20, dtype=torch.int32)
        cells = torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -128, 127)
        return torch.conv2d(torch.fake_quantize_per_tensor_affine(x, 0.03, 100, 0, 255), cells)

    program = tc.compile(tc.from_torch(Lambda(layer), x))
    assert distance(program(x), layer(x)) < 1e-6 and "bits=" in program.dump("fold_quantization")


def test_compare_names_the_layer_that_loses_most_and_skip_spares_it(rng):
    gains = np.float32([1000, *[1] * 15]).reshape(16, 1, 1)

    def layers(x):
        x = tc.conv(x, rng.normal(size=(16, 16, 1, 1)), name="first") * gains
        return tc.conv(x, rng.normal(size=(16, 16, 1, 1)) / gains, name="touchy")

    graph, samples = graph_of(layers, (1, 16, 6, 6)), rng.normal(size=(5, 16, 6, 6))
    result = tc.compare(tc.compile(tc.quantize(graph, samples)), samples[:1], reference=graph)
    assert result.error > 0.3 and str(result).index("touchy") < str(result).index("first ")
    spared = tc.compile(tc.quantize(graph, samples, skip=["touchy"]))
    assert tc.compare(spared, samples[:1], reference=graph, blame=False).error < 0.03


def test_quantize_refuses_what_it_cannot_learn_from(rng):
    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(4, 2, 3)), name="conv"), (1, 2, "t"))
    good = rng.normal(size=(1, 2, 9))
    for samples, message in [
        ([], "no samples"),
        ([good, good[:, :1]], "sample 2: input 'x0' has shape"),
        ([good * np.nan], "sample 1: .* NaN"),
    ]:
        with pytest.raises(tc.InputError, match=message):
            tc.quantize(graph, samples)
    with pytest.raises(tc.GraphError, match="the nearest are 'conv'"):
        tc.quantize(graph, [good], skip=["cnov"])
    with pytest.raises(tc.UnsupportedError, match="no float32 layer"):
        tc.quantize(tc.quantize(graph, [good]), [good])


def test_a_quantised_graph_streams(rng):
    def layers(x):
        x = tc.relu(tc.conv(x, rng.normal(size=(20, 8, 3)), padding=[(2, 0)]))
        return tc.conv(x, rng.normal(size=(20, 20, 3)), padding=1)

    x = np.float32(rng.normal(size=(1, 8, 50)))
    program = tc.compile(tc.quantize(graph_of(layers, (1, 8, "t")), [x]))
    stream = program.stream()
    pieces = [*map(stream.push, np.split(x, 5, 2)), stream.flush()]
    assert distance(np.concatenate(pieces, 2), program(x)) < 2e-3


def test_bfloat16_rounds_products_where_the_processor_gains_by_it(rng):
    weight = rng.normal(size=(64, 63, 1, 1))
    program = tc.compile(
        graph_of(lambda x: tc.conv(x, weight), (1, 63, 9, 9)), precision="bfloat16"
    )
    result, has_it = tc.compare(program), bool(host_cpu().dot_for("bfloat16", "bfloat16"))
    assert result.ok and (result.error > 1e-4) == has_it == ("vdpbf16ps" in program.dump("asm"))
    assert ("was ignored" in program.profile(seconds=0).precision_note) != has_it
