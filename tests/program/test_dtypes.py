"""Integers, booleans and halves, against torch."""

import copy
import ctypes
import math
import pickle
import subprocess
from itertools import product

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import Lambda, assert_close, export_onnx, graph_of
from tinyconv.cli import main
from tinyconv.ir.dtypes import DTYPES, FLOATS
from tinyconv.runtime.cuda import nvrtc

PROMOTED_BY_TORCH = [dtype for dtype in DTYPES if dtype not in ("uint16", "uint32", "uint64")]
TARGETS = pytest.mark.parametrize(
    "options", [{}, {"arch": "x86-64-v2"}, {"target": "cuda", "emulate": True}], ids=str
)


def run(function, *tensors, **options):
    """`function` builds several results from one input for each tensor."""
    graph = tc.Graph()
    for result in function(
        *(graph.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(tensors))
    ):
        graph.output(result)
    program = tc.compile(graph, checked=True, **options)
    if options.get("target") == "cuda" and nvrtc.is_available():
        assert program.backend.cubin
    results = program(*tensors)
    assert_same(program.run_stage("fold_constants", *tensors), results)
    return results


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@TARGETS
def test_every_cast(options):
    numbers = torch.cat([torch.randn(40) * 300, torch.tensor([0, -0.0, 0.5, -1, 255, 256, 2049])])
    tensors = [numbers.long().to(getattr(torch, dtype)) for dtype in DTYPES if dtype not in FLOATS]
    tensors += [numbers.to(getattr(torch, dtype)) for dtype in DTYPES if dtype in FLOATS]
    got = run(lambda *xs: [tc.cast(*pair) for pair in product(xs, DTYPES)], *tensors, **options)
    assert_same(got, [x.to(getattr(torch, dtype)) for x, dtype in product(tensors, DTYPES)])


@TARGETS
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_every_half_and_every_tie(half, options):
    every = torch.arange(-(2**15), 2**15).short().view(half)
    between = (every.float() + every.roll(1).float()) / 2
    near = torch.stack([between, between * (1 + 2**-23), between * (1 - 2**-23), every.float() * 3])
    got = run(lambda x, y: [tc.cast(x, "float32"), tc.cast(y, half)], every, near, **options)
    assert_same(got, (every.float(), near.to(half)))


@TARGETS
def test_what_torch_leaves_undefined(options):
    def function(x, y, z):
        return tc.cast(x, "int16"), tc.cast(x, "int32"), tc.cast(x, "int64"), y // z, y % z

    low, x = -(2**31), torch.tensor([math.nan, math.inf, -math.inf, 3e9, -1e30])
    y, z = torch.tensor([[5, low, low, -7], [0, -1, 0, 2]], dtype=torch.int32)
    assert [result.tolist() for result in run(function, x, y, z, **options)] == [
        [0, -1, 0, -1, 0],  # the limits of int32, wrapped round
        [0, ~low, low, ~low, low],
        [0, 2**63 - 1, -(2**63), 3 * 10**9, -(2**63)],
        [0, low, 0, -4],
        [0, 0, 0, 1],
    ]


@TARGETS
def test_large_integers_stay_exact(options):
    def function(x, ops=tc):
        extremes = ops.amax(x, 1), ops.amin(x, 0), ops.argmax(x, 1), ops.argmin(x)
        return ops.sum(x, 1), x * 3 + (2**62 + 1), x // 1001, x > 2**62 + 1, *extremes

    x = torch.randint(-9, 9, (3, 300)) + torch.tensor([[2**62], [-(2**63) + 9], [0]])
    assert_same(run(function, x, **options), function(x, torch))


@TARGETS
def test_powers_and_products_of_integers(options):
    def function(*tensors):
        results = []
        for x in tensors:
            results += [x ** (x & 63), 3 ** (x[0] & 127), x**70, x[:, :17] @ x[:17], x @ x[0]]
        return results

    kinds = map(torch.iinfo, (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))
    tensors = [torch.randint(k.min, k.max, (19, 35), dtype=getattr(torch, k.dtype)) for k in kinds]
    assert_same(run(function, *tensors, **options), function(*tensors))


def test_a_narrow_precision_leaves_products_of_integers_alone():
    x = torch.randint(-(2**31), 2**31, (64, 64), dtype=torch.int32)
    options = {"target": "cuda", "emulate": True, "precision": "tf32"}
    program = tc.compile(graph_of(lambda x: x @ x, x.shape, dtype="int32"), **options)
    assert_same(program(x), x @ x)


def test_bytes_do_not_wrap_round_on_their_way_to_a_fraction():
    def function(x, ops, norm):
        weights = (
            ops.softmax(x, 1),
            ops.log_softmax(x, 1),
            ops.scaled_dot_product_attention(x, x, x),
        )
        return *weights, ops.local_response_norm(x, 3), norm(x, 2, 1), norm(x, 3, 1)

    x = torch.randint(0, 256, (2, 4, 3), dtype=torch.uint8)
    program = tc.compile(
        graph_of(lambda x: function(x, tc, tc.vector_norm), x.shape, dtype="uint8")
    )
    wanted = function(x.double(), nn.functional, torch.linalg.vector_norm)
    for got, want in zip(program(x), wanted, strict=True):
        assert_close(got, want)


def test_a_copy_with_new_elements_keeps_the_old_ones():
    def function(x):
        return (
            tc.assign(x, 0, 2.5),
            tc.slice_scatter(x, [2.5], 0, 0, 1),
            tc.pad(x, (1, -1), value=big),
        )

    big, x = 2**60 + 1, torch.randint(2**60, 2**61, (3,))
    written = [2, *x[1:].tolist()]
    assert [y.tolist() for y in run(function, x)] == [written, written, [big, *x[:2].tolist()]]


@TARGETS
def test_special_floats(options):
    def function(x, y, ops=tc):
        whole = ops.round(x), ops.floor(x), ops.ceil(x), ops.trunc(x), ops.sign(x)
        places = ops.argmax(x, 1), ops.argmin(x, 1), ops.argmax(x, 0)
        return x < y, x <= y, x == y, x != y, x // y, x % y, ops.fmod(x, y), *whole, *places

    cells = torch.tensor([0, 0.5, 1.5, -2.5, 0.1, 1, 1, -7, math.inf, -math.inf, math.nan])
    x, y = torch.stack([cells.roll(n)[:6] for n in range(11)]), cells[:, None]
    assert_same(run(function, x, y, **options), function(x, y, torch))


@pytest.mark.parametrize("dtype", PROMOTED_BY_TORCH)
def test_promotion_follows_torch(dtype):
    graph = tc.Graph()
    pairs = {
        name: (graph.input(name, 3, name), torch.ones(3).to(getattr(torch, name)))
        for name in PROMOTED_BY_TORCH
    }
    x, tensor = pairs[dtype]
    for other, like in [*pairs.values(), (2, 2), (0.5, 0.5), (True, True)]:
        for operation in (lambda a, b: a * b, lambda a, b: b / a, lambda a, b: a < b):
            wanted = str(operation(tensor, like).dtype)
            assert f"torch.{operation(x, other).dtype}" == wanted


def test_a_number_keeps_its_value():
    x, y = torch.tensor([3e-4, 0.25]).half(), torch.tensor([200, 7], dtype=torch.uint8)
    scaled, below = run(lambda x, y: [x * 1e5, y < 300], x, y)
    assert_same((scaled, below), (x * 1e5, torch.tensor([True, True])))


def test_an_integer_input_takes_what_it_holds_exactly():
    program = tc.compile(graph_of(lambda x: x + 1, (3,), dtype="uint8"))
    for given in ([0, 7, 254], np.array([0, 7, 254.0]), torch.tensor([0, 7, 254]).half()):
        assert program(given).tolist() == [1, 8, 255]
    for bad in (256, -1, 0.5, math.nan):
        with pytest.raises(tc.InputError, match=f"uint8 cannot hold {bad}"):
            program([0, bad, 0])


def test_mistakes_name_the_remedy(rng):
    x = tc.Graph().input("x", (1, 2, 5), "uint8")
    with pytest.raises(tc.GraphError, match=r"got uint8; convert it to a float with tc.cast"):
        tc.conv(x, rng.normal(size=(3, 2, 1)))
    with pytest.raises(tc.GraphError, match=r"use tc.cond or tc.where"):
        bool(x > 0)
    with pytest.raises(tc.GraphError, match="must be booleans"):
        tc.where(x, x, 0)
    with pytest.raises(tc.GraphError, match="takes booleans and integers"):
        x / 2 & 1
    with pytest.raises(tc.GraphError, match="uint8 cannot hold"):
        tc.pad(x, (1, 1), value=-1)


def test_values_still_work_in_lists_and_sets():
    graph = tc.Graph()
    x, y, z = graph.input("x", 2), graph.input("y", 2), graph.input("z", 3)
    assert [None, z, x, y].index(y) == 3 and y not in [x] and x != y and len({x, y, x}) == 2


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_a_half_module_is_closer_to_float64_than_torch_is(half, tmp_path):
    layers = nn.Conv1d(3, 16, 3), nn.GELU(), Lambda(lambda x: x * 1.1 + 1e-8), nn.Conv1d(16, 4, 3)
    module, x = (
        nn.Sequential(*layers).to(half).requires_grad_(False),
        torch.randn(9, 3, 999).to(half),
    )
    program = tc.compile(tc.from_torch(module, x, shapes=[(9, 3, "t")]))
    exact, got = copy.deepcopy(module).double()(x.double()), program(x)
    assert got.dtype == half and (got - exact).norm() < (module(x) - exact).norm()
    assert tc.compare(program).ok and program.report(tmp_path / "page.html")
    stream = program.stream()
    pieces = torch.cat([*map(stream.push, x.split(400, 2)), stream.flush()], 2)
    assert_close(pieces.float(), exact, torch.finfo(half).eps)


def test_a_half_onnx_file(rng):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        halves (float16[2, 9] x, float16[9, 9] w) => (float16[2, 9] y, int64[2] top) {
            z = MatMul(x, w) y = Softmax(z) top = ArgMax<axis=1, keepdims=0>(y)
        }""")
    x, w = (rng.normal(size=shape).astype("float16") for shape in [(2, 9), (9, 9)])
    (y, top), exact = tc.compile(tc.from_onnx(model))(x, w), torch.tensor(x.astype(float) @ w)
    assert y.dtype == "float16" and top.tolist() == exact.argmax(1).tolist()
    assert_close(y, exact.softmax(1), 1e-3)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 21, 1))

    def forward(self, image):
        return self.body(image.permute(0, 3, 1, 2) / 255 - 0.5).argmax(1).byte()


def test_from_pixels_to_a_class_map(tmp_path):
    module, image = Segmenter(), torch.randint(0, 256, (1, 64, 48, 3), dtype=torch.uint8)
    program = tc.compile(tc.from_torch(module, image))
    labels = program(image)
    assert (labels != module(image)).sum() <= 1 < len(labels.unique())
    assert tc.compare(program).ok
    assert not tc.compare(program, reference=lambda x: module(x).flip(1), blame=False).ok

    code, header = program.export(tmp_path)
    (source := tmp_path / "main.c").write_text(f"""#include "{header}"
        void label(const uint8_t *x, uint8_t *y) {{ model_run(model_create(1), x, y); }}""")
    command = ["cc", "-Werror", "-shared", "-fPIC", source, code, "-o", tmp_path / "label.so"]
    subprocess.run(command, check=True)
    result = torch.zeros_like(labels)
    ctypes.CDLL(tmp_path / "label.so").label(
        *(ctypes.c_void_p(x.data_ptr()) for x in (image, result))
    )
    assert_same(result, labels)


@TARGETS
def test_int16_wraps_round_as_in_torch(options):
    def function(x, signed, unsigned, ops=tc):
        moved = ops.transpose(x, 0, 1), ops.amax(x, 1), ops.argmin(x, 1), ops.sum(x, 0)
        return x * x + 30000, ~x, x // 7, abs(x), signed * unsigned, *moved

    x = torch.randint(-(2**15), 2**15, (37, 300), dtype=torch.int16)
    tensors = x, x.to(torch.int8), x.flip(1).to(torch.uint8)
    assert_same(run(function, *tensors, **options), function(*tensors, torch))


def test_int16_from_the_importers_to_the_export(tmp_path):
    module = Lambda(lambda audio: (audio.flip(1) * 0.75).short() + audio)
    audio = torch.randint(-(2**15), 2**15, (2, 50), dtype=torch.int16)
    (tmp_path / "m.onnx").write_bytes(export_onnx(module, (audio,)))
    np.save(tmp_path / "x.npy", audio.numpy())
    assert main(["compare", str(tmp_path / "m.onnx"), str(tmp_path / "x.npy")]) == 0

    graph = tc.from_torch(module, audio)
    assert str(tc.parse(str(graph))) == str(graph)
    program = tc.compile(pickle.loads(pickle.dumps(graph)))
    assert_same(program(audio), module(audio))
    assert tc.compare(program, audio).ok

    code, header = program.export(tmp_path)
    (source := tmp_path / "main.c").write_text(f"""#include "{header}"
        void mix(const int16_t *x, int16_t *y) {{ model_run(model_create(1), x, y); }}""")
    command = ["cc", "-Werror", "-shared", "-fPIC", source, code, "-o", tmp_path / "mix.so"]
    subprocess.run(command, check=True)
    result = torch.zeros_like(audio)
    ctypes.CDLL(tmp_path / "mix.so").mix(*(ctypes.c_void_p(x.data_ptr()) for x in (audio, result)))
    assert_same(result, module(audio))
