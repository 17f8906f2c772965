"""Random sorts, scatters, masks and running sums, which must give exactly what torch does."""

import random

import numpy as np
import torch

import tinyconv as tc

DTYPES = ["float32", "float32", "float64", "int64", "int32", "int8", "uint8"]


def assign(m, x, key, src):
    if m is tc:
        return tc.assign(x, key, src)
    x = x.clone()
    x[key] = src
    return x


def sort(m, x, dim, descending):
    if m is tc:
        return tc.sort(x, dim, descending)
    return x.sort(dim=dim, descending=descending, stable=True)


def topk(m, x, k, dim):
    return tc.topk(x, k, dim) if m is tc else [y.narrow(dim, 0, k) for y in sort(m, x, dim, True)]


def along(dim, part):
    return (*[slice(None)] * dim, part)


def draw_step(rng):
    """Returns a function of `tc` or torch, x, an axis, indices shaped like x, and a few more."""
    reduce, flag, cut = rng.choice(["sum", "amax", "amin"]), rng.random() < 0.5, rng.randrange(8)
    parts = rng.choice([2, 3, 9, 50])
    return rng.choice([
        lambda m, x, dim, index, some: sort(m, x, dim, flag),
        lambda m, x, dim, index, some: topk(m, x, x.shape[dim] // parts, dim),
        lambda m, x, dim, index, some: [m.cumsum(x, dim)],
        lambda m, x, dim, index, some: [m.scatter(x, dim, index, x + 1)],
        lambda m, x, dim, index, some: [
            m.scatter_reduce(x, dim, index, x + 1, reduce, include_self=flag)
        ],
        lambda m, x, dim, index, some: [m.index_add(x, dim, some, x[along(dim, some)])],
        lambda m, x, dim, index, some: [assign(m, x, along(dim, some), 3)],
        lambda m, x, dim, index, some: [x[x > cut], m.nonzero(index > cut)],
        lambda m, x, dim, index, some: [assign(m, x, x > cut, x[x > cut] + 1)],
        lambda m, x, dim, index, some: [x[m.sum(x, -1) > cut * x.shape[-1]]],
        lambda m, x, dim, index, some: [m.cumsum(x, dim)[..., m.sum(index, 0) % 2 > 0]],
        lambda m, x, dim, index, some: sort(m, x[x > cut], 0, flag),
        lambda m, x, dim, index, some: m.unique(x, return_inverse=True, return_counts=True),
        lambda m, x, dim, index, some: [m.searchsorted(sort(m, x, -1, False)[0], x, right=flag)],
    ])  # fmt: skip


def draw_arrays(rng, shape, dtype, dim):
    size = shape[dim]
    x, index = rng.integers(0, 8, shape).astype(dtype), rng.integers(0, size or 1, shape)
    return x, index, rng.integers(0, size or 1, min(size, 5))


def routines(case, **options):
    rng, numbers = random.Random(case.seed), np.random.default_rng(case.seed)
    rank, dtype = rng.choice([2, 2, 3, 4]), rng.choice(DTYPES)
    dim, steps = rng.randrange(rank), [draw_step(rng) for _ in range(rng.choice([1, 2]))]

    def draw_size(axis):
        return rng.choice(
            [0, 1, 7, 16, 33, 130, 700] if axis == dim else [0, *[1, 2, 3, 9, 17] * 2]
        )

    shape = list(map(draw_size, range(rank)))
    declared = [f"n{axis}" if rng.random() < 0.3 else size for axis, size in enumerate(shape)]
    layout = rng.choice(["NCHW", "NHWC"]) if rank > 2 else "NCHW"
    order = (0, *range(2, rank), 1) if layout == "NHWC" else tuple(range(rank))

    graph = tc.Graph()
    x = graph.input("x", [declared[axis] for axis in order], dtype, layout)
    index = graph.input("index", declared, "int64")
    some = graph.input(
        "some", ["some" if isinstance(declared[dim], str) else min(shape[dim], 5)], "int64"
    )
    for step in steps:
        for result in step(tc, x, dim, index, some):
            graph.output(result)
    program = tc.compile(graph, checked=True, **(options or {"threads": rng.choice([1, 2, 3])}))

    other = [draw_size(axis) if isinstance(n, str) else n for axis, n in enumerate(declared)]
    for sizes in (shape, other):
        x, index, some = draw_arrays(numbers, sizes, dtype, dim)
        tensors = torch.tensor(x), dim, torch.tensor(index), torch.tensor(some)
        wanted = [result for step in steps for result in step(torch, *tensors)]
        results = program.run_flat(x.transpose(order), index, some)
        for got, want in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(got, want, f"{sizes}\n{graph}", strict=True)
    return "compiled"


ROUTINE_ROUTES = {
    "routines": routines,
    "routines cuda": lambda case: routines(case, target="cuda", emulate=True),
}
