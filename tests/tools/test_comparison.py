from dataclasses import replace

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv.ir import ops
from tinyconv.tools.analysis.differences import relative_error


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1, 4.5], [1, 4], 0.125),
        ([1e-6], [0], 1e-6),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 2], 0.5),
        ([np.nan], [1], np.inf),
        ([1], [np.nan], np.inf),
        ([-np.inf], [np.inf], np.inf),
        ([1, 1], [1], np.inf),
    ],
)
def test_error(got, want, error):
    assert relative_error(np.array(got, float), np.array(want, float)) == error


def test_a_wrong_pass_is_noticed(rng):
    def flip_weights(network):
        def flipped(node):
            is_weight = isinstance(node.op, ops.Constant)
            return replace(node, op=ops.Constant(node.op.array[..., ::-1])) if is_weight else node

        return replace(network, nodes=tuple(map(flipped, network.nodes)))

    graph = graph_of(lambda x: tc.conv(x, rng.normal(size=(2, 2, 3))), (1, 2, 9))
    result = tc.compare(tc.compile(graph, passes=[flip_weights]))
    assert not result.ok and result.error > 0.1
    assert str(result).startswith("DIFFERS from torch.nn.functional in float64")


def test_a_given_reference_is_used_and_named():
    program = tc.compile(graph_of(tc.tanh, (7,)))
    assert str(tc.compare(program, reference=torch.tanh)).startswith("matches the reference tanh")
    assert not tc.compare(program, reference=torch.sigmoid)
    assert "shape (7,), not (3,)" in str(tc.compare(program, reference=lambda x: x[:3]))


@pytest.mark.parametrize(
    ("function", "dtype", "bound"),
    [
        (tc.tanh, "float32", 2e-5),
        (lambda x: tc.tanh(x) + x, "float32", 1e-4),
        (tc.tanh, "float64", 1e-12),
    ],
)
def test_bounds(function, dtype, bound):
    assert tc.compare(tc.compile(graph_of(function, (7,), dtype=dtype))).outputs[0].bound == bound


def test_the_bound_widens_where_torch_itself_loses_digits():
    result = tc.compare(tc.compile(graph_of(lambda x: (x + 1e5) - 1e5, (100,))))
    assert result.ok and result.error > 1e-4


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_the_reference_can_crop_an_axis_away(mode):
    program = tc.compile(graph_of(lambda x: tc.pad(x, (-1, 0), mode), (2, 3, 1)))
    assert program.outputs[0].shape == (2, 3, 0) and tc.compare(program)


@pytest.mark.parametrize(
    "options", [{}, {"count_include_pad": False, "ceil_mode": True}, {"divisor_override": 5}]
)
def test_a_3d_average_may_fill_its_window_only_with_padding(options):
    graph = graph_of(lambda x: tc.avg_pool(x, 3, (2, 1, 2), 1, **options), (2, 3, 4, 5, 2))
    assert tc.compare(tc.compile(graph)).ok
