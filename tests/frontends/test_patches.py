"""unfold and fold, and max pooling's indices with max_unpool, held to torch."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from torch.nn import functional

import tinyconv as tc
from tests.helpers import Lambda, assert_close, check_op, graph_of, small_integers

CUDA = {"target": "cuda", "emulate": True}
# Each is a kernel, a dilation, a padding and a stride.
WINDOWS = [((3, 2), (1, 2), (2, 1), (2, 3)), (2, 1, 0, 2), (1, 1, 1, 3), (3, 2, 0, 1)]


def test_fold_and_unfold_at_dynamic_sizes(rng):
    def round_trip(library, x):
        columns = library.unfold(x, *WINDOWS[0])
        return columns, library.fold(columns * columns, x.shape[2:], *WINDOWS[0])

    graph = graph_of(lambda x: round_trip(tc, x), ("n", 3, "h", "w"))
    program = tc.compile(graph, checked=True)
    for shape in (2, 3, 7, 9), (1, 3, 1, 1), (0, 3, 4, 5):
        x = torch.tensor(rng.normal(size=shape), dtype=torch.float32)
        for got, want in zip(program(x), round_trip(functional, x), strict=True):
            assert got.shape == want.shape
            assert_close(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_fold_and_unfold_with_gradients(window, rng):
    x = rng.normal(size=(2, 3, 7, 9))
    columns = rng.normal(size=functional.unfold(torch.tensor(x), *window).shape)
    check_op(lambda x: tc.unfold(x, *window), lambda x: functional.unfold(x, *window), x)
    for given in columns, columns[0]:
        check_op(
            lambda x: tc.fold(x, (7, 9), *window),
            lambda x: functional.fold(x, (7, 9), *window),
            given,
        )


def with_ties(rng, shape):
    x = small_integers(rng, shape)
    x[x < -1] = -np.inf
    x[rng.random(shape) < 0.1] = np.nan
    return torch.tensor(x)


@pytest.mark.slow
@pytest.mark.parametrize("target", [{}, CUDA], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_indices_of_maxima(rank, target, rng):
    options = (3, 2, 3)[:rank], 2, (1, 0, 1)[:rank], (1, 2, 1)[:rank], True
    graph = graph_of(lambda x: tc.max_pool_with_indices(x, *options), (2, 9, *"dhw"[:rank]))
    program = tc.compile(tc.parse(str(graph)), checked=True, **target)
    for size in (5, 8, 19), (4, 3, 3):
        x = with_ties(rng, (2, 9, *size[-rank:]))
        wanted = getattr(functional, f"max_pool{rank}d")(x, *options, return_indices=True)
        np.testing.assert_equal(program(x.numpy()), [want.numpy() for want in wanted])
        assert tc.compare(program, x).ok


def unpooled(x, rank):
    top, indices = tc.max_pool_with_indices(x, [3] * rank, 2, 1)
    return tc.max_unpool(top * 2, indices, [3] * rank, 2, 1, x.shape)


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "shape"), [(1, (2, 3, 8)), (2, (3, 6, 5)), (3, (1, 2, 4, 3, 5))])
def test_max_unpool_with_gradients(rank, shape, rng):
    def in_torch(x):
        top, indices = getattr(functional, f"max_pool{rank}d")(x, 3, 2, 1, return_indices=True)
        unpool = getattr(functional, f"max_unpool{rank}d")
        return unpool(top * 2, indices, 3, 2, 1, x.shape[-rank:])

    check_op(lambda x: unpooled(x, rank), in_torch, rng.normal(size=shape))


def test_max_unpool_checks_its_indices():
    graph = tc.Graph()
    graph.output(
        tc.max_unpool(graph.input("x", (1, 2, "t")), graph.input("i", (1, 2, "t"), "int64"), 2)
    )
    program, x = tc.compile(graph, checked=True), np.float32([[[5], [7]]])
    assert program(x, np.int64([[[1], [0]]])).tolist() == [[[0, 5], [7, 0]]]
    for index in 2, -1:
        with pytest.raises(tc.InputError, match="out of range"):
            program(x, np.int64([[[index], [0]]]))


@pytest.mark.slow
def test_onnx_indices_and_an_unpooled_odd_size(rng):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [
        helper.make_node("MaxPool", ["x"], ["top", "indices"], **window),
        helper.make_node(
            "MaxPool", ["x"], ["t", "i"], pads=[1, 0, 0, 1], storage_order=1, **window
        ),
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("MaxUnpool", ["top", "indices", "shape"], ["y"], **window),
    ]
    given = helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 3, "h", "w"])
    graph = helper.make_graph(
        nodes, "model", [given], list(map(helper.make_empty_tensor_value_info, "yi"))
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    session = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())
    x = rng.normal(size=(2, 3, 5, 7)).astype("float32")
    np.testing.assert_equal(tc.compile(tc.from_onnx(model))(x), session.run(None, {"x": x}))


@pytest.mark.slow
def test_from_torch(rng):
    def model(x):
        columns = functional.unfold(x.nan_to_num(0, 0, 0), 2, stride=3)
        return (
            functional.fold(columns, (7, 9), 2, stride=3),
            functional.max_pool2d(x[0], 3, 2, 1, return_indices=True),
            functional.max_unpool1d(*functional.max_pool1d(x[0], 2, return_indices=True), 2),
            functional.adaptive_max_pool2d(x, (3, 1), return_indices=True),
        )

    x = with_ties(rng, (2, 3, 7, 9))
    program = tc.compile(tc.from_torch(Lambda(model), x))
    torch.testing.assert_close(program(x), model(x), equal_nan=True)


@pytest.mark.parametrize(("build", "message"), [
    (lambda x: tc.fold(x, (4, 4), 2), "each of 9 windows"),
    (lambda x: tc.fold(x, (3, 4), (3, 1)), "multiple of 3 rows"),
    (lambda x: tc.unfold(x, 9), "larger than the padded"),
    (lambda x: tc.unfold(x, (1, 1, 1)), "3-D images"),
])  # fmt: skip
def test_refusals(build, message):
    with pytest.raises(tc.GraphError, match=message):
        graph_of(build, (1, 8, 4))
