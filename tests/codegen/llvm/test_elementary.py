"""The polynomials, element by element against torch in float64."""

import itertools

import numpy as np
import pytest
import torch

import tinyconv as tc
from tests.helpers import graph_of
from tinyconv.ir.scalar_functions import MATH_FUNCTIONS

UNARY = [name for name, function in MATH_FUNCTIONS.items() if function.arity == 1]
SPECIAL = [0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-40, 1e-310, 88.7, -103, 709.7, 1e30]
SPECIAL += [-1e30, np.inf, -np.inf, np.nan]


def assert_within_ulps(got, want, ulps):
    info = np.finfo(got.dtype)
    with np.errstate(over="ignore"):
        want = np.where(np.isinf(rounded := want.numpy().astype(got.dtype)), rounded, want)
    np.testing.assert_allclose(got, want, rtol=ulps * info.eps, atol=info.tiny)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", [*UNARY, "rsqrt"])
def test_function(name, dtype, rng):
    x = np.concatenate([rng.normal(size=5000) * 10.0 ** rng.uniform(-8, 4, 5000), SPECIAL])
    x = x[np.argsort(np.abs(x))].astype(dtype)  # so that large arguments do not share every vector
    got = tc.compile(graph_of(getattr(tc, name), x.shape, dtype=dtype))(x)
    want = getattr(torch, name)(torch.tensor(x).double())
    assert_within_ulps(got, want, 64 if (name, dtype) == ("erf", "float64") else 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pow(dtype, rng):
    pairs = [*itertools.product(SPECIAL, [0, 1, -1, 2, 3, -3, 0.5, -2.5, np.inf, -np.inf, np.nan])]
    x, y = np.array([*pairs, *rng.normal(size=(500, 2)) * 3], dtype).T
    got = tc.compile(graph_of(tc.pow, x.shape, y.shape, dtype=dtype))(x, y)
    # The error grows with the logarithm of the result.
    assert_within_ulps(got, torch.tensor(x).double() ** torch.tensor(y).double(), 256)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logarithms_of_powers_of_their_base_are_whole(dtype):
    exponents = np.arange(-120, 121, dtype=dtype)
    graph = graph_of(lambda x, y: (tc.log2(tc.exp2(x)), tc.log10(y)), (241,), (11,), dtype=dtype)
    twos, tens = tc.compile(graph)(exponents, 10 ** np.arange(11))
    assert twos.tolist() == exponents.tolist() and tens.tolist() == list(range(11))


@pytest.mark.parametrize("name", ["sigmoid", "silu"])
def test_functions_of_one_plus_exp_keep_their_tails(name):
    x = np.append(np.linspace(-87, 90, 20001), SPECIAL).astype("float32")
    got = tc.compile(graph_of(getattr(tc, name), x.shape))(x)
    assert_within_ulps(got, getattr(torch.nn.functional, name)(torch.tensor(x).double()), 4)


def test_one_plus_exp_overflows_only_where_the_sum_does():
    x = np.append(np.linspace(88, 89.5, 301), SPECIAL).astype("float32")
    got = tc.compile(graph_of(lambda x: 1 + tc.exp(x), x.shape))(x)
    assert_within_ulps(got, 1 + torch.tensor(x).double().exp(), 4)


def test_gelu_is_within_two_roundings_of_its_input_and_zero_far_below():
    x = np.append(np.linspace(-8, 8, 20001), [1e30, -1e30]).astype("float32")
    got = tc.compile(graph_of(tc.gelu, x.shape))(x)
    want = torch.nn.functional.gelu(torch.tensor(x).double()).numpy()
    assert (abs(got - want) <= 2 * np.finfo("float32").eps * abs(x)).all()
    assert not got[x < -6].any()
