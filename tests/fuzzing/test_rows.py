"""Random reductions among views and broadcasts, with many values kept as outputs."""

import contextlib
import random

import numpy as np
import pytest

import tinyconv as tc
from tests.helpers import LAYOUTS, slow_except

SEEDS_IN_A_TEST = 12


def steps(x, other, choose, rng):
    """Reductions, arithmetic and views, as functions that may raise GraphError."""
    dim, keep = choose.randrange(x.ndim), choose.random() < 0.6
    dims, size = choose.sample(range(x.ndim), choose.randint(1, x.ndim)), x.shape[dim]
    reductions = [
        lambda: choose.choice([tc.softmax, tc.log_softmax])(x, dim),
        lambda: tc.layer_norm(x, x.shape[dim:], rng.normal(size=x.shape[dim:]), eps=0.1),
        lambda: choose.choice([tc.sum, tc.mean, tc.amax, tc.amin])(x, dims, keep),
        lambda: tc.var(x, dims, correction=0, keepdim=keep),
        lambda: x - tc.mean(x, dims, True),
        lambda: tc.group_norm(x, choose.choice([1, 2]), eps=0.1),
    ]
    arithmetic = [
        lambda: choose.choice([tc.add, tc.mul, tc.maximum])(x, other),
        lambda: tc.cast(tc.tanh(x), choose.choice(["float32", "float64"])),
        lambda: tc.where(rng.normal(size=x.shape[dim:]) > 0, x, other),
        lambda: x @ rng.normal(size=(x.shape[-1], 5)),
    ]
    views = [
        lambda: tc.permute(x, choose.sample(range(x.ndim), x.ndim)),
        lambda: tc.reshape(tc.flip(x, dims), choose.sample(x.shape, x.ndim)),
        lambda: tc.slice(x, dim, 0, choose.choice([1, 2, None]), choose.choice([1, 2])),
        lambda: tc.pad(x, choose.choices([0, 0, 1, 2], k=2 * (x.ndim - dim))),
        lambda: choose.choice([tc.concat, tc.stack])([x, other], dim),
        lambda: tc.expand(tc.slice(x, dim, 0, 1), x.shape),
        lambda: tc.index_select(x, dim, choose.choices(range(size), k=size)),
    ]
    return choose.choice([reductions, reductions, arithmetic, views, views])


def draw_graph(seed):
    choose, rng, graph = random.Random(seed), np.random.default_rng(seed), tc.Graph()
    shape = choose.choices([1, 2, 3, 4, 8, 17], k=choose.randrange(4))
    values = [graph.input("x", (*shape, choose.choice([1, 5, 16, 40])))]
    while len(values) < 7 and values[-1].ndim:
        with contextlib.suppress(tc.GraphError):
            step = choose.choice(steps(values[-1], choose.choice(values), choose, rng))
            values.append(step())
    for value in values[1:]:
        if value is values[-1] or choose.random() < 0.4:
            graph.output(value, layout=choose.choice(LAYOUTS) if value.ndim > 2 else "NCHW")
    return graph


@pytest.mark.parametrize(
    "choice", slow_except([f"{t} {n}" for t in ("cpu", "cuda") for n in range(8)], "cpu 0")
)
def test_random_rows_match_their_graph(choice):
    target, number = choice.split()
    for seed in range(int(number) * SEEDS_IN_A_TEST, (int(number) + 1) * SEEDS_IN_A_TEST):
        graph = draw_graph(seed)
        program = tc.compile(graph, target=target, emulate=target == "cuda", checked=True)
        inputs = program.sample_inputs()
        values = program.run_stage("graph", *inputs, values=True)
        # A value that should be zero is off by the rounding of those before it.
        scale = max(abs(value).max() for value in values.values())
        for got, output in zip(program.run_flat(*inputs), graph.network.outputs, strict=True):
            want = output.layout.store(values[output.value])
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * scale, err_msg=f"{seed}")
