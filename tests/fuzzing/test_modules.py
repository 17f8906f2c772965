"""A few of the modules that `make fuzz` draws."""

import pytest
import torch

from tests.fuzzing.modules import draw
from tests.fuzzing.routes import ROUTES
from tests.helpers import slow_except
from tinyconv.dynamo import planning

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", slow_except(range(40), *range(1, 7)))
@torch.no_grad()
def test_a_random_module(seed, route):
    case = draw(seed)
    print(case)
    ROUTES[route](case)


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
