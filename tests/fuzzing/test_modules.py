"""A few of the modules that `make fuzz` draws."""

import pytest
import torch

from tests.fuzzing.dtypes import DTYPE_ROUTES
from tests.fuzzing.gradients import GRADIENT_ROUTES
from tests.fuzzing.modules import draw
from tests.fuzzing.quantized import QUANTIZED_ROUTES
from tests.fuzzing.recurrent import RECURRENT_ROUTES
from tests.fuzzing.routes import ROUTES
from tests.fuzzing.signals import draw_signal
from tests.fuzzing.sizes import CUDA_ROUTES, SIZE_ROUTES
from tests.helpers import slow_except
from tinyconv.dynamo import planning
from tinyconv.ir import derivatives
from tinyconv.ir.ops import base
from tinyconv.passes.graph.clocks import Reach

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", slow_except(range(40), *range(1, 7)))
@torch.no_grad()
def test_a_random_module(seed, route):
    case = draw(seed)
    print(case)
    ROUTES[route](case)


@pytest.mark.parametrize("route", SIZE_ROUTES | CUDA_ROUTES)
@pytest.mark.parametrize("seed", slow_except(range(30), 7))
@torch.no_grad()
def test_a_random_module_with_open_sizes(seed, route):
    print(draw(seed), draw_signal(seed))
    (SIZE_ROUTES | CUDA_ROUTES)[route](draw(seed))


@pytest.mark.parametrize("route", DTYPE_ROUTES | QUANTIZED_ROUTES)
@pytest.mark.parametrize("seed", slow_except(range(30), 4))
@torch.no_grad()
def test_a_random_module_of_mixed_dtypes(seed, route):
    (DTYPE_ROUTES | QUANTIZED_ROUTES)[route](draw(seed))


@pytest.mark.parametrize("route", GRADIENT_ROUTES)
@pytest.mark.parametrize("seed", slow_except([*range(30), 103], 4, 103))
@torch.no_grad()
def test_random_gradients(seed, route):
    print(draw(seed))
    GRADIENT_ROUTES[route](draw(seed))


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("route", ["grad module", "training"])
def test_the_fuzzer_notices_a_wrong_derivative(route, monkeypatch):
    monkeypatch.setitem(derivatives.RULES, "mul", derivatives.RULES["add"])
    base._formula_for.cache_clear()
    with pytest.raises(AssertionError, match="error"):
        for seed in range(1, 40):
            GRADIENT_ROUTES[route](draw(seed))
    base._formula_for.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("route", RECURRENT_ROUTES)
@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_a_random_recurrent_layer(seed, route):
    RECURRENT_ROUTES[route](draw(seed))


@pytest.mark.slow
@torch.no_grad()
def test_the_fuzzer_notices_a_stream_that_runs_ahead(monkeypatch):
    results = Reach.results
    monkeypatch.setattr(Reach, "results", lambda reach, cells: results(reach, cells + 1))
    with pytest.raises(AssertionError, match="error"):
        for seed in range(1, 10):
            SIZE_ROUTES["stream"](draw(seed))


@torch.no_grad()
def test_the_fuzzer_notices_views_that_become_copies(monkeypatch):
    monkeypatch.setattr(planning, "_is_view", lambda node: False)
    monkeypatch.setattr(planning, "_replay", copying(planning._replay))
    with pytest.raises(AssertionError, match=r"strides or aliasing|error"):
        for seed in range(1, 30):
            ROUTES["torch.compile"](draw(seed))


def copying(replay):
    def wrong(node, values):
        replay(node, values)
        if isinstance(values[node], torch.Tensor):
            values[node] = values[node].clone()

    return wrong


def test_a_buffer_may_carry_the_history_of_a_finished_step():
    assert GRADIENT_ROUTES["training"](draw(378)) == "partly compiled"
