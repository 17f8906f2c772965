"""Random small networks of every op, with branches and several outputs, against torch."""

import contextlib
import math
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinyconv as tc
from tests.helpers import (
    ARCHES,
    CHANNELS,
    LAYOUTS,
    assert_close,
    assert_matches_torch,
    fewer_examples,
    graph_of,
)
from tinyconv.ir.ops.convolution import TRANSPOSED_ALGORITHMS


class Grower:
    """Each `add_` method puts one more op on top of `x`, or raises GraphError."""

    def __init__(self, draw, rng, values, rare_algorithm):
        self.draw, self.rng, self.values, self.rare_algorithm = draw, rng, values, rare_algorithm

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def weights(self, *shape):
        return self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def add_conv(self, x):
        groups = self.pick(1, 1, x.shape[1], math.gcd(x.shape[1], 12))
        outputs = groups * self.pick(x.shape[1] // groups, self.draw(CHANNELS) // groups + 1)
        kernel = [self.pick(1, 1, 2, 3, 3, 5 if x.ndim < 5 else 2)] * (x.ndim - 2)
        weight = self.weights(outputs, x.shape[1] // groups, *kernel)
        return tc.conv(
            x,
            weight,
            self.pick(None, self.weights(outputs)),
            stride=self.pick(1, 1, 2),
            padding=self.pick("same", "same", 0, 2),
            groups=groups,
            algorithm=self.pick(
                "auto", "auto", "auto", "im2col", "across_groups", self.rare_algorithm
            ),
        )

    def add_conv_transpose(self, x):
        weight = self.weights(
            x.shape[1], self.draw(CHANNELS), *[self.pick(1, 2, 3, 4)] * (x.ndim - 2)
        )
        stride = self.pick(1, 2) if max(x.shape[2:]) < 16 else 1
        algorithm = self.pick("auto", *TRANSPOSED_ALGORITHMS)
        return tc.conv_transpose(x, weight, stride=stride, padding="same", algorithm=algorithm)

    def add_batch_norm(self, x):
        mean, weight, bias = self.rng.normal(size=(3, x.shape[1]))
        return tc.batch_norm(x, mean, self.rng.uniform(0.5, 2, x.shape[1]), weight, bias)

    def add_activation(self, x):
        return self.pick(
            tc.relu,
            tc.leaky_relu,
            tc.sigmoid,
            tc.tanh,
            lambda x: tc.clip(x, -0.5, 1),
            lambda x: tc.prelu(x, self.weights(x.shape[1])),
            lambda x: x * tc.sigmoid(x),
            tc.gelu,
            tc.hardswish,
            tc.sin,
        )(x)

    def add_arithmetic(self, x):
        shape = [self.pick(1, size) for size in x.shape[self.pick(0, 1, 2) :]]
        other = self.pick(*self.values, self.rng.normal(size=shape), 1.5)
        return self.pick(tc.add, tc.sub, tc.mul)(*self.pick((x, other), (other, x)))

    def add_pool(self, x):
        window = self.pick(2, 3), self.pick(1, 2), self.pick(0, 1)
        ceil_mode = self.pick(False, True)
        return self.pick(
            lambda: tc.max_pool(x, *window, ceil_mode=ceil_mode),
            lambda: tc.avg_pool(x, *window, ceil_mode, self.pick(False, True)),
            lambda: x * tc.global_avg_pool(x),
            lambda: x - tc.global_max_pool(x),
            lambda: tc.adaptive_avg_pool(x, self.pick(2, 3, 7)),
            lambda: tc.adaptive_max_pool(x, self.pick(2, 3, 7)),
        )()

    def add_pad(self, x):
        amounts = [self.pick(-1, 0, 1, 2) for _ in range(2 * (x.ndim - 2))]
        mode = self.pick("constant", "constant", "reflect", "replicate", "circular")
        return tc.pad(x, amounts, mode, self.pick(0, 0.5) if mode == "constant" else None)

    def add_movement(self, x):
        dim = self.pick(1, 1, 0, -1)
        return self.pick(
            lambda: tc.flip(x, dim),
            lambda: tc.concat([x, self.pick(*self.values)], dim),
            lambda: tc.concat([tc.relu(x), x, -x], dim),
            lambda: tc.reshape(x, (x.shape[0], *x.shape[:0:-1])),
        )()

    def add_view(self, x):
        dim = self.pick(*range(1, x.ndim))
        picks = self.rng.integers(0, x.shape[dim], 5)
        return self.pick(
            lambda: tc.transpose(x, dim, -1),
            lambda: tc.slice(x, dim, self.pick(0, -1), None, self.pick(1, 2, -1, -3)),
            lambda: tc.index_select(x, dim, picks),
            lambda: tc.slice_scatter(x, 0.5, dim, 1, None, self.pick(1, 2)),
            lambda: tc.expand(tc.slice(x, dim, 0, 1), x.shape),
            lambda: tc.pixel_shuffle(tc.concat([x, -x, x, x * x], -3), 2),
        )()

    def add_resize(self, x):
        factor = self.pick(0.6, 1.5, 2) if max(x.shape[2:]) < 16 else 0.5
        return tc.interpolate(x, scale_factor=factor, mode=self.pick("nearest", "linear", "cubic"))

    def add_reduction(self, x):
        dim = self.pick(*range(x.ndim))
        return self.pick(
            lambda: tc.softmax(x, dim),
            lambda: tc.group_norm(x, self.pick(1, x.shape[1]), eps=0.1),
            lambda: tc.layer_norm(x, x.shape[-1], eps=0.1),
            lambda: x + tc.vector_norm(x, 2, dim, keepdim=True),
            lambda: tc.local_response_norm(x, 3, 0.5),
            lambda: x @ tc.transpose(x, -1, -2),
            lambda: self.weights(4, x.shape[-2]) @ x,
        )()

    def add_rows(self, x):
        """A softmax or a norm whose parts later ops and the outputs may read too."""
        dims = self.pick(-1, -1, 1, (1, -1), tuple(range(2, x.ndim)))
        first = self.pick(tc.amax, tc.mean)(x, dims, True)
        terms = self.pick(tc.exp, lambda x: x * x + 0.1)(tc.tanh(x - first))
        second = self.pick(tc.sum, tc.mean)(terms, dims, True)
        self.values += [first, terms, second]
        return self.pick(terms, x) / second

    def add_linear(self, x):
        return tc.linear(x, self.weights(5, x.shape[-1]), self.weights(5))


GROWTH = ["add_conv"] + [name for name in vars(Grower) if name.startswith("add_")]


def random_network(draw, rng, rare_algorithm="winograd"):
    rank = draw(st.sampled_from([1, 2, 2, 3]))
    size = [draw(st.integers(3, [30, 12, 5][rank - 1])) for _ in range(rank)]
    graph = tc.Graph()
    dtype = draw(st.sampled_from(["float32", "float32", "float64"]))
    values = [graph.input("x", (draw(st.integers(1, 2)), draw(CHANNELS), *size), dtype)]
    grower = Grower(draw, rng, values, rare_algorithm)
    for _ in range(draw(st.integers(3, 8))):
        with contextlib.suppress(tc.GraphError, tc.UnsupportedError):
            values.append(getattr(grower, grower.pick(*GROWTH))(values[-1]))
    graph.output(values[-1], layout=grower.pick(*LAYOUTS))
    if draw(st.booleans()):
        flat = tc.flatten(grower.pick(*values), 1)
        graph.output(tc.linear(flat, grower.weights(3, flat.shape[1])))
    if draw(st.booleans()):
        graph.output(grower.pick(*values))
    return graph


@pytest.mark.parametrize("arch", ARCHES)
@settings(max_examples=3 * settings().max_examples)
@given(st.data(), st.integers(0, 2**16), st.sampled_from(["auto", *LAYOUTS]), st.integers(1, 3))
def test_random_network_matches_torch(arch, data, seed, layout, threads):
    graph = random_network(data.draw, np.random.default_rng(seed))
    program = tc.compile(graph, arch=arch, layout=layout, threads=threads, checked=seed % 2)
    result = tc.compare(program)
    assert result.ok, f"{result}\n{graph}"


@fewer_examples(6)
@given(st.data(), st.integers(0, 2**16))
def test_every_stage_of_a_random_network_agrees(data, seed):
    rng = np.random.default_rng(seed)
    graph = random_network(data.draw, rng)
    program, x = tc.compile(graph, checked=True), rng.normal(size=graph.inputs[0].shape)
    wanted = program.run_flat(x)
    for stage in program.stages:
        results = program.run_stage(stage, x)
        for got, want in zip(results if len(wanted) > 1 else [results], wanted, strict=True):
            assert_close(got, want, 1e-4)


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (lambda x: tc.flip(x, 1), 1500),
        (lambda x: tc.reshape(tc.transpose(tc.reshape(x, (5, 6, 7)), 0, 2), x.shape), 30),
        (lambda x: tc.concat([x * number for number in range(150)], 1), 1),
        (lambda x: tc.sum(tc.softmax(x)), 2),
    ],
    ids=["deep", "nested divisions", "wide", "scalars"],
)
def test_extreme_graphs(layer, count):
    graph = graph_of(lambda x: reduce(lambda y, _: layer(y), range(count), x), (3, 10, 7))
    assert_matches_torch(graph)
