"""A few of the modules that `make fuzz` draws."""

import math
from dataclasses import replace

import pytest
import torch

import tinyconv as tc
from tests.fuzzing.gradients import GRADIENT_ROUTES
from tests.fuzzing.modules import draw
from tests.fuzzing.routes import ROUTES
from tests.fuzzing.run import attempt
from tests.fuzzing.schedules import SCHEDULE_ROUTES
from tests.fuzzing.script_modules import SCRIPT_ROUTES
from tests.fuzzing.sequences import SEQUENCE_ROUTES
from tests.fuzzing.sizes import SIZE_ROUTES
from tests.fuzzing.table import TABLE
from tests.fuzzing.tally import Demand, Outcome, Tally, observe
from tests.helpers import graph_of
from tinyconv.dynamo import partitioning, plans
from tinyconv.ir.footprint import SlidingWindow
from tinyconv.ir.ops import base
from tinyconv.ir.scalar_functions import SCALAR_FUNCTIONS

pytestmark = pytest.mark.filterwarnings("ignore")


FIRST_SEED = 1


def quick_count(route):
    """Gives how many of a route's cases must really run in `make test`."""
    if route in SCHEDULE_ROUTES:
        return 3 if "cuda" in route else 25
    if route in ROUTES:
        return 6
    if route in SEQUENCE_ROUTES | SCRIPT_ROUTES:
        return 1
    if route in ("hostile layer", "hostile network", "hostile dynamic", "hostile cuda"):
        return 4
    return 1 if "cuda" in route or route.startswith(("control ", "grad control")) else 2


@pytest.mark.parametrize("route", TABLE)
@torch.no_grad()
def test_a_few_cases_really_run(route, tally):
    """A case that is refused gives way to the next seed's, but only so often."""
    count, (share, outcome, outcome_share) = quick_count(route), TABLE[route].demand
    for seed in range(FIRST_SEED, FIRST_SEED + math.ceil(2 * count / (outcome_share or share))):
        print(f"--route '{route}' --seed {seed} --cases 1")
        tally.add(route, TABLE[route].run(seed))
        if tally.ran(route) >= count and (not outcome or tally.named(route, outcome) >= count / 2):
            return
    pytest.fail(f"too few cases ran:\n{tally}")


@pytest.mark.slow
@pytest.mark.parametrize("route", TABLE)
@torch.no_grad()
def test_enough_of_many_cases_run(route, tally):
    for seed in range(40 if route in ROUTES else 30):
        tally.add(route, attempt(route, seed))
    assert not tally.problems({route: TABLE[route].demand})


@pytest.mark.parametrize("route", GRADIENT_ROUTES)
@torch.no_grad()
def test_the_gradients_of_a_chosen_seed(route, tally):
    tally.add(route, TABLE[route].run(103))
    assert tally.ran(route)


def test_a_route_that_runs_nothing_is_no_pass():
    def refused_after_a_call():
        tc.compile(graph_of(tc.relu, (1,)))([1.0])
        return "refused"

    tally = Tally()
    tally.add("idle", observe(lambda: "compiled"))
    tally.add("refusing", observe(refused_after_a_call))
    for number in range(100):
        tally.add("seldom", Outcome("compiled", True) if number < 30 else Outcome("skipped", False))
        tally.add("mostly", Outcome("compiled", True) if number < 60 else Outcome("skipped", False))
        tally.add("plain", Outcome("rounded" if number < 20 else "compiled", True))
    problems = tally.problems(
        dict.fromkeys(tally.routes, Demand(0.6)) | {"plain": Demand(1, "rounded", 0.5)}
    )
    assert [problem.split(":")[0] for problem in problems] == [
        "idle",
        "refusing",
        "seldom",
        "plain",
    ]


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("route", ["grad module", "training"])
def test_the_fuzzer_notices_a_wrong_derivative(route, monkeypatch):
    wrong = replace(SCALAR_FUNCTIONS["mul"], derivatives=SCALAR_FUNCTIONS["add"].derivatives)
    monkeypatch.setitem(SCALAR_FUNCTIONS, "mul", wrong)
    base._formula_for.cache_clear()
    with pytest.raises(AssertionError, match="error"):
        for seed in range(1, 40):
            GRADIENT_ROUTES[route](draw(seed))
    base._formula_for.cache_clear()


@pytest.mark.slow
@torch.no_grad()
def test_the_fuzzer_notices_a_stream_that_runs_ahead(monkeypatch):
    results = SlidingWindow.results
    monkeypatch.setattr(SlidingWindow, "results", lambda window, size: results(window, size + 1))
    with pytest.raises(AssertionError, match="error"):
        for seed in range(1, 10):
            SIZE_ROUTES["stream"](draw(seed))


@torch.no_grad()
def test_the_fuzzer_notices_views_that_become_copies(monkeypatch):
    monkeypatch.setattr(partitioning, "is_view", lambda node: False)
    monkeypatch.setattr(plans.TorchStep, "_run", copying(plans.TorchStep._run))
    with pytest.raises(AssertionError, match=r"strides or aliasing|error"):
        for seed in range(1, 30):
            ROUTES["torch.compile"](draw(seed))


def copying(replay):
    def wrong(step, fill, allocate, values):
        replay(step, fill, allocate, values)
        if isinstance(values[step.name], torch.Tensor):
            values[step.name] = values[step.name].clone()

    return wrong


def test_a_buffer_may_carry_the_history_of_a_finished_step():
    assert GRADIENT_ROUTES["training"](draw(378)) == "partly compiled"
