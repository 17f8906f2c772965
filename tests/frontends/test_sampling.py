"""roi_align, roi_pool and deform_conv, held to torchvision and to ONNX Runtime."""

import numpy as np
import pytest
import torch
from onnx import helper
from torchvision import ops as vision

import tinyconv as tc
from tests.helpers import Lambda, as_tensors, assert_close, check_op, graph_of

CUDA = {"target": "cuda", "emulate": True}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def boxes_in(x, count, seed=0):
    """Rows of (image, x1, y1, x2, y2). Some hang over the edge, and some are turned over."""
    rng = np.random.default_rng(seed)
    size = np.array(x.shape[:1:-1])
    start = rng.uniform(-0.3, 1, (count, 2)) * size
    end = start + rng.uniform(-0.1, 1.1, (count, 2)) * size
    return np.float32(np.column_stack([rng.integers(0, len(x), count), start, end]))


def aligned_in(library, x, boxes):
    return (
        library.roi_align(x, boxes, (3, 2), 0.5, 2),
        library.roi_align(x, boxes, 2, 1.0, -1, True),
    )


def test_roi_align_at_any_count_of_boxes():
    x = normal(2, 19, 9, 11)
    program = tc.compile(
        graph_of(lambda *operands: aligned_in(tc, *operands), x.shape, ("k", 5)), checked=True
    )
    whole = np.float32([[1, 0, 0, 4, 8], [0, 2, 2, 2, 2], [1, -40, -30, 50, 90]])
    for boxes in (boxes_in(x, 40), whole, whole[:0]):
        wanted = aligned_in(vision, *map(torch.tensor, (x, boxes)))
        for got, want in zip(program(x, boxes), wanted, strict=True):
            assert got.shape == want.shape
            assert_close(got, want)

    wild = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 3e38, -1e12, 1e7, 2], (300, 4))
    boxes = np.float32(np.vstack([whole, np.column_stack([np.zeros(300), wild])]))
    for got, want in zip(program(x, boxes), program(x, whole), strict=True):
        assert_close(got[:3], want)
    for image in (2, -1, np.nan, 1e30):
        with pytest.raises(tc.InputError, match="out of range"):
            program(x, np.float32([[image, 0, 0, 4, 4]]))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 3, 8, 70, "c"])
@pytest.mark.parametrize("options", [{}, {"layout": "NCHW"}, {"arch": "x86-64-v2"}, CUDA], ids=str)
def test_rois_with_any_channels_and_layouts(channels, options):
    x = normal(2, 75 if channels == "c" else channels, 13, 10)
    shape = ("n", "c", "h", "w") if channels == "c" else x.shape
    boxes = boxes_in(x, 9)

    def pools(library, x, boxes):
        few = library.roi_align(x, boxes[:1], 1, 1.0, 1) * 2
        return *aligned_in(library, x, boxes), library.roi_pool(x, boxes, (2, 3), 0.8), few

    graph = graph_of(lambda *operands: pools(tc, *operands), shape, boxes.shape)
    program = tc.compile(graph, checked=True, **options)
    wanted = pools(vision, *map(torch.tensor, (x, boxes)))
    for got, want in zip(program(x, boxes), wanted, strict=True):
        assert_close(got, want)
    assert tc.compare(program, x, boxes).ok


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [
    ("roi_align", (0.7, 2, True)), ("roi_align", (1.0, 0, False)), ("roi_pool", (0.7,))
])  # fmt: skip
def test_gradients_of_rois(name, options):
    x = normal(2, 5, 7, 8)
    boxes = [boxes_in(x, count)[:, 1:] for count in (3, 2)]
    check_op(
        lambda x: getattr(tc, name)(x, boxes, (2, 3), *options),
        lambda x: getattr(vision, name)(x, as_tensors(*boxes), (2, 3), *options),
        x,
    )


@pytest.mark.parametrize("channels", [14, "c"])
def test_a_last_vector_of_channels_reads_nothing_past_the_image(channels):
    x, boxes = normal(1, 14, 1, 1), np.float32([[0, 0, 0, 1, 1]])
    graph = tc.Graph()
    image = graph.input("x", (1, 1, 1, channels), layout="NHWC")
    graph.output(tc.roi_align(image, boxes, 1, sampling_ratio=1))
    assert_close(tc.compile(graph, checked=True)(x.reshape(1, 1, 1, 14)), x)


def test_a_fixed_count_of_no_boxes():
    x, boxes = normal(1, 3, 4, 4), np.zeros((0, 5))
    graph = graph_of(lambda x: (tc.roi_align(x, boxes, 2), tc.roi_pool(x, boxes, 2)), x.shape)
    assert [y.shape for y in tc.compile(graph)(x)] == [(0, 3, 2, 2)] * 2


def onnx_model(node, opset, *arrays):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in zip(node.input, arrays, strict=True)
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, node.output))
    graph = helper.make_graph([node], "model", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def assert_like_onnx_runtime(node, opset, *arrays):
    runtime = pytest.importorskip("onnxruntime")
    model = onnx_model(node, opset, *arrays)
    session = runtime.InferenceSession(model.SerializeToString())
    wanted = session.run(None, dict(zip(node.input, arrays, strict=True)))
    for got, want in zip(tc.compile(tc.from_onnx(model)).run_flat(*arrays), wanted, strict=True):
        assert_close(got, want)


ONNX_CASES = [(10, "avg", 0), (10, "max", 3), (16, "avg", 2), (16, "max", 0)]


@pytest.mark.slow
@pytest.mark.parametrize("case", ONNX_CASES, ids=str)
def test_onnx_roi_align(case):
    opset, mode, ratio = case
    x = normal(2, 4, 9, 11) - 1
    boxes = np.vstack([boxes_in(x, 30), np.float32([[0, -90, -70, 80, 60]])])
    options = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "mode": mode}
    node = helper.make_node("RoiAlign", ["x", "boxes", "images"], ["y"], **options)
    assert_like_onnx_runtime(node, opset, x, boxes[:, 1:].copy(), np.int64(boxes[:, 0]))


@pytest.mark.slow
def test_onnx_max_roi_pool():
    x = normal(2, 4, 9, 11)
    node = helper.make_node("MaxRoiPool", ["x", "b"], ["y"], pooled_shape=(2, 3), spatial_scale=0.8)
    assert_like_onnx_runtime(node, 16, x, boxes_in(x, 30))


def test_torchvisions_ops_import():
    x, weight, offset = map(
        torch.tensor, (normal(1, 6, 5, 6), normal(4, 3, 2, 2), normal(1, 24, 4, 5))
    )
    boxes = torch.tensor(boxes_in(x, 4))

    def model(x, offset, boxes):
        moved = vision.deform_conv2d(x, offset, weight)
        return vision.roi_align(moved, [boxes[:, 1:]], 2, sampling_ratio=2)

    graph = tc.from_torch(Lambda(model).eval(), x, offset, boxes)
    assert_close(tc.compile(graph)(x, offset, boxes), model(x, offset, boxes))


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (6, 6)])
def test_deform_conv_and_all_its_gradients(groups, offset_groups):
    geometry = (2, 1), (1, 2), (1, 2)
    x, weight, bias = normal(2, 6, 7, 5), normal(6, 6 // groups, 3, 2), normal(6)
    offset, mask = normal(2, offset_groups * 12, 4, 7) * 2, normal(2, offset_groups * 6, 4, 7)
    offset[0, :, :2] = np.round(offset[0, :, :2])  # A weight of 0 has a gradient too.
    check_op(
        lambda *operands: tc.deform_conv(*operands[:4], *geometry, operands[4]),
        lambda *operands: vision.deform_conv2d(*operands[:4], *geometry, operands[4]),
        *(x, offset, weight, bias, mask),
    )


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_deform_conv_by_whole_pixels_at_dynamic_sizes(rank):
    weight, pads = normal(5, 20, *[2] * rank), [(1, 0)] * rank
    graph = tc.Graph()
    x = graph.input("x", ("n", 20, *"dhw"[:rank]))
    offset = graph.input("offset", ("n", 2 * rank * 2**rank, *"dhw"[:rank]))
    graph.output(tc.deform_conv(x, offset, weight, padding=pads))
    program = tc.compile(graph, checked=True)
    for batch, size in (2, (5, 3, 4)[:rank]), (0, (2,) * rank), (1, (1,) * rank):
        x = normal(batch, 20, *size)
        moves = np.zeros((batch, 2 * 2**rank, rank, *size), "float32")
        moves[:, :, 0] = 1  # That is as if the first axis were padded at its other end.
        padded = torch.nn.functional.pad(torch.tensor(x), [1, 0] * (rank - 1) + [0, 1])
        want = getattr(torch, f"conv{rank}d")(padded, torch.tensor(weight))
        moves = moves.reshape(batch, 2 * rank * 2**rank, *size)
        assert_close(program(x, moves), want)
        assert not program(x, moves + np.inf).any()


@pytest.mark.parametrize(("build", "message"), [
    (lambda x: tc.roi_align(x, np.zeros((2, 4)), 2), "must have 5"),
    (lambda x: tc.roi_align(x, [np.zeros((2, 5))], 2), "must have 4"),
    (lambda x: tc.roi_align(x, [], 2), "empty list"),
    (lambda x: tc.roi_align(x[0], np.zeros((2, 5)), 2), "height, width"),
    (lambda x: tc.roi_pool(x, np.zeros((2, 5)), 0), "output_size"),
    (lambda x: tc.deform_conv(x, np.zeros((1, 2, 5, 4)), np.zeros((3, 4, 1, 1))), "offset has"),
    (lambda x: tc.deform_conv(x, np.zeros((1, 6, 5, 5)), np.zeros((3, 4, 1, 1))), "do not divide"),
])  # fmt: skip
def test_refusals(build, message):
    with pytest.raises(tc.GraphError, match=message):
        graph_of(build, (1, 4, 5, 5))


def random_network(rng):
    """A sampling op among random layers, which fusion and layouts must cope with."""

    def pick(*options):
        return options[rng.integers(len(options))]

    channels, batch = pick(1, 2, 6, 8, 28, 64, 66, 130), pick(1, 2)
    size = pick(1, 4, 9, 17), pick(1, 5, 8, 33)
    shape = [pick(n, n, name) for n, name in zip((batch, *size), "nhw", strict=True)]
    graph, dtype = tc.Graph(), pick("float32", "float32", "float32", "float64")
    x = graph.input("x", (shape[0], channels, *shape[1:]), dtype)
    arrays = [normal(batch, channels, *size)]

    def layer(x, outputs, kernel=1):
        weight = rng.normal(size=(outputs, x.shape[1], kernel, kernel)) / x.shape[1] ** 0.5
        return tc.conv(x, weight, padding=kernel // 2)

    x = pick(lambda: x, lambda: tc.relu(x), lambda: layer(x, channels), lambda: tc.flip(x, 1))()
    if rng.random() < 0.3:
        groups, offset_groups = (pick(1, 2) if channels % 2 == 0 else 1 for _ in range(2))
        weight = rng.normal(size=(4, channels // groups, 3, 1))
        offset, mask = layer(x, 6 * offset_groups), layer(x, 3 * offset_groups)
        y = tc.deform_conv(x, offset, weight, padding=(1, 0), mask=pick(None, mask))
    else:
        arrays.append(boxes_in(arrays[0], count := pick(1, 2, 9, 21), seed=rng.integers(99)))
        boxes = graph.input("boxes", (pick(count, "k"), 5), dtype)
        bins = pick(1, 2, 7, (3, 16), (40, 30))
        y = tc.roi_align(x, boxes, bins, 1.0, pick(0, 1, 2, 3), pick(False, True))
        y = tc.roi_pool(x, boxes, 2) if rng.random() < 0.2 else y
    for _ in range(rng.integers(3)):
        y = pick(
            lambda y: tc.tanh(y) + y,
            lambda y: tc.concat([y, layer(y, 3)], 1),
            lambda y: tc.concat(
                [tc.relu(y), tc.expand(graph.constant(2, dtype), y.shape)], pick(0, 1)
            ),
            lambda y: layer(tc.relu(layer(y, 8, 3)), 16),
            lambda y: tc.softmax(y, pick(1, 3)),
            lambda y: tc.global_avg_pool(y),
            lambda y: tc.transpose(y, 2, 3),
        )(y)
    graph.output(y, layout=pick("NCHW", "NHWC"))
    if rng.random() < 0.2:
        graph.output(x)
    options = pick({}, {}, {}, {"layout": "NCHW"}, {"layout": "NHWC"}, {"arch": "x86-64-v2"}, CUDA)
    return graph, arrays, options | {"threads": pick(1, 2, 5), "checked": pick(True, False)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(35, 65))
def test_among_random_layers(seed):
    graph, arrays, options = random_network(np.random.default_rng(seed))
    result = tc.compare(tc.compile(graph, **options), *arrays)
    assert result.ok, f"{result}\n{graph}"
