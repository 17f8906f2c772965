"""A few of the cases of `tests.fuzzing.cuda`."""

import pytest

from tests.fuzzing.cuda import ROUNDED, check
from tests.fuzzing.tally import observe
from tests.helpers import slow_except
from tinyconv.tools.checking import rounding_bounds

PRECISIONS = ["float32", "tf32", "float16", "bfloat16"]


@pytest.mark.parametrize("seed", slow_except(range(60), *range(6)))
def test_a_random_graph(seed, request, tally):
    route = f"cuda {PRECISIONS[seed % 4]}"
    tally.add(route, observe(check, seed, PRECISIONS[seed % 4], request.config.getoption("--gpu")))
    assert tally.ran(route)


def test_the_fuzzer_meets_rounding_and_would_notice_too_much(monkeypatch):
    assert check(2, "bfloat16") == ROUNDED
    monkeypatch.setattr(rounding_bounds, "TIMES_ROUNDING_ERROR", 0.5)
    with pytest.raises(AssertionError, match="over the bound"):
        check(2, "bfloat16")
