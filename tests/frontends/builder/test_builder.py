"""Mistakes raise on the line that builds the node, say what would work, and lose nothing."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import graph_of

W = np.random.default_rng(0).normal(size=(6, 4, 3, 3))
UP = W.transpose(1, 0, 2, 3)

MISTAKES = [
    (lambda x: tc.conv(x, W[:, :3]), "x has 4 channels.*needs 3"),
    (lambda x: tc.conv(x, W[0, 0]), "two channel axes"),
    (lambda x: tc.conv(x, W[:0]), "none of them empty"),
    (lambda x: tc.conv(x, W[..., 0]), "1-D window needs 3 axes"),
    (lambda x: tc.conv(x, W, W[0, :, 0, 0]), r"bias has shape \(4,\); it must be \(6,\)"),
    (lambda x: tc.conv(x, W[:5, :2], groups=2), "do not divide into 2 groups"),
    (lambda x: tc.conv(x, W, groups=0), "groups is 0; it must be 1 or more"),
    (lambda x: tc.conv(x, W, stride=0), "stride is 0"),
    (lambda x: tc.conv(x, W, stride=1.5), "must be an integer"),
    (lambda x: tc.conv(x, W, stride=True), "must be an integer"),
    (lambda x: tc.conv(x, W, stride=(1, 1, 1)), "one for each of 2 axes"),
    (lambda x: tc.conv(x, W, dilation=5), "larger than the padded input"),
    (lambda x: tc.conv(x, W, padding=-1), "must be 0 or more"),
    (lambda x: tc.conv(x, W, padding=None), "must be an integer"),
    (lambda x: tc.conv(x, W, padding="some"), "choose from 'valid', 'same'"),
    (lambda x: tc.conv(x, W, padding=[(1, 2)]), "for each of 2 axes"),
    (lambda x: tc.conv(x, W, padding=8, padding_mode="reflect"), "at most 7 fits"),
    (lambda x: tc.conv(x, W, padding=9, padding_mode="circular"), "at most 8 fits"),
    (lambda x: tc.conv(x, W, padding_mode="mirror"), "choose from 'zeros'"),
    (lambda x: tc.conv(x, W, algorithm="subpixel"), "choose from 'auto', 'direct'"),
    (lambda x: tc.conv(x, W * 1j), "real numbers"),
    (lambda x: tc.conv(x, "weights"), "real numbers"),
    (lambda x: tc.conv(x, None), "got NoneType"),
    (lambda x: tc.conv(x, [[1, 2], [3]]), "weight"),
    (lambda x: tc.conv(x, W, name="x0"), "name is in use"),
    (lambda x: tc.conv(x, W, name=3), "must be a string"),
    (lambda x: tc.conv(np.zeros((1, 4, 8, 8)), W), "value from Graph.input"),
    (lambda x: tc.conv(x, tc.Graph().input("w", W.shape)), "different graphs"),
    (lambda x: tc.conv_transpose(x, W), "in channels, out channels"),
    (lambda x: tc.conv_transpose(x, UP, groups=3), "do not divide"),
    (lambda x: tc.conv_transpose(x, UP, output_padding=1), "less than the stride or the dilation"),
    (lambda x: tc.conv_transpose(x, UP, padding=5), "crops all"),
    (lambda x: tc.conv_transpose(x, UP, padding="full"), "choose from"),
    (
        lambda x: tc.conv_transpose(x, UP, stride=2, output_size=20),
        r"from \(17, 17\) to \(18, 18\)",
    ),
    (
        lambda x: tc.conv_transpose(x, UP, stride=2, output_size=17, output_padding=1),
        "one of the two",
    ),
    (lambda x: tc.conv_transpose(x, UP, output_size=(1, 5, 10, 10)), "but the result is"),
    (lambda x: tc.max_pool(x, 9), "larger than the input"),
    (lambda x: tc.max_pool(x, 3, padding=2), "at most half"),
    (lambda x: tc.avg_pool(x, 2, divisor_override=0), "divisor_override is 0"),
    (lambda x: tc.batch_norm(x, [0, 0], [1, 1]), r"running_mean has shape \(2,\)"),
    (lambda x: tc.prelu(x, [1, 2]), r"needs \(4,\) or one slope"),
    (lambda x: tc.linear(x, W[:, :, 0, 0]), r"must be \(\.\.\., in\) and \(out, in\)"),
    (lambda x: tc.leaky_relu(x, "steep"), "must be a real number"),
    (lambda x: x + np.zeros(3), "do not broadcast"),
    (lambda x: tc.pad(x, (1, 2, 3)), "two amounts"),
    (lambda x: tc.pad(x, (-4, -5)), "crops more than an axis of size 8"),
    (lambda x: tc.pad(x, (1, 1), "reflect", 2), "takes no value"),
    (lambda x: tc.flip(x, 4), "from -4 to 3"),
    (lambda x: tc.flip(x, (1, -3)), "twice"),
    (lambda x: tc.concat([x, np.zeros((1, 4, 8, 7))], 1), "differ only on axis 1"),
    (lambda x: tc.concat([]), "got nothing"),
    (lambda x: tc.concat(x), "list of values"),
    (lambda x: tc.reshape(x, (5, 5)), "has 256 elements"),
    (lambda x: tc.reshape(x, (-1, -1)), "give every size"),
    (lambda x: x.graph.input("x0", (1,)), "name is in use"),
    (lambda x: x.graph.input("y", (1, -1)), "must be 0 or more"),
    (lambda x: x.graph.input("y", (1, None)), "must be an integer"),
    (lambda x: x.graph.input("y", (1,), "flaot"), "choose from 'bool', "),
    (lambda x: x.graph.input("y", (1,), layout="NHWC"), "needs a batch axis"),
    (lambda x: x.graph.input("y", (1, 2), layout="HWC"), "choose from 'NCHW', 'NHWC'"),
    (lambda x: x.graph.output(np.zeros(2)), "one value of this graph"),
    (lambda x: x.graph.output(x, "output"), "name is in use"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[m for _, m in MISTAKES])
def test_mistake(mistake, message):
    graph = tc.Graph()
    graph.output(x := graph.input("x0", (1, 4, 8, 8)))
    before = str(graph), dict(graph.kinds)
    with pytest.raises(tc.GraphError, match=message):
        mistake(x)
    assert (str(graph), graph.kinds) == before


def test_an_error_names_its_node():
    with pytest.raises(tc.GraphError, match=r"^conv 'stem': "):
        graph_of(lambda x: tc.conv(x, W, name="stem"), (1, 5, 8, 8))


def test_a_pair_in_one_dimension_gets_a_hint():
    with pytest.raises(tc.GraphError, match=r"\[\(2, 0\)\]"):
        graph_of(lambda x: tc.conv(x, W[..., 0], padding=(2, 0)), (1, 4, 8))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x: tc.conv(x, W, stride=3, algorithm="winograd"), "use 'direct'"),
        (lambda x: tc.batch_norm(x, W[0, :, 0, 0], W[1, :, 0, 0], training=True), "running"),
        (lambda x: x.graph.input("y", (1,), "complex64"), "choose from"),
        (lambda x: x.graph.input("y", (1,), torch.complex64), "choose from"),
    ],
)
def test_unsupported(attempt, message):
    with pytest.raises(tc.UnsupportedError, match=message):
        graph_of(attempt, (1, 4, 8, 8))


def test_other_spellings_build_the_same_graph():
    def built(dtype, layout, **options):
        graph = tc.Graph()
        graph.output(tc.conv(graph.input("x", (1, 8, 8, 4), dtype, layout), W, **options))
        return str(graph)

    clean = built("float64", "NHWC", stride=(2, 2), padding="same", algorithm="direct")
    assert (
        built(np.float64, "nhwc", stride=np.int64(2), padding="SAME", algorithm="Direct") == clean
    )
    assert (
        built(torch.double, "NHWC", stride=np.array([2, 2]), padding="Same", algorithm="direct")
        == clean
    )
    assert (
        built("Float64", "NHWC", stride=torch.Size([2]), padding="same", algorithm="direct")
        == clean
    )


def test_constants_are_copied(rng):
    weight, x = W.astype("f4"), rng.normal(size=(1, 4, 8, 8))
    graph = graph_of(lambda x: tc.conv(x, weight), x.shape)
    before = tc.compile(graph)(x)
    weight += 1
    np.testing.assert_array_equal(tc.compile(graph)(x), before)


def test_a_graph_describes_itself():
    graph = tc.Graph()
    x = graph.input("x", (2, 8, 7, 4), layout="NHWC")
    graph.output(tc.relu(tc.conv(x, W, padding="same", name="stem")), "y", "NHWC")
    assert [(p.name, p.shape, p.dtype) for p in (*graph.inputs, *graph.outputs)] == [
        ("x", (2, 8, 7, 4), "float32"),
        ("y", (2, 8, 7, 6), "float32"),
    ]
    assert str(graph).splitlines() == [
        "%x: f32[2, 4, 8, 7] NHWC = input()",
        "%stem.weight: f32[6, 4, 3, 3] = constant()",
        "%stem: f32[2, 6, 8, 7] = conv(%x, %stem.weight, stride=(1, 1), padding='same', dilation=(1, 1))",  # noqa: E501
        "%relu: f32[2, 6, 8, 7] = relu(%stem)",
        "output y = %relu as NHWC",
    ]  # fmt: skip
    edges = graph.to_networkx()
    assert set(edges.edges) == {("x", "stem"), ("stem.weight", "stem"), ("stem", "relu")}
    assert edges.nodes["stem"] == {"op": "conv", "shape": (2, 6, 8, 7), "dtype": "float32"}


def test_importing_tinyconv_loads_neither_torch_nor_onnx():
    code = "import sys, tinyconv; sys.exit('torch' in sys.modules or 'onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
