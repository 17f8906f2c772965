import os
import tempfile
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, is_hypothesis_test, settings

from tests.compiler.verifying import verify_every_stage
from tests.fuzzing.tally import Outcome, Tally
from tests.helpers import cut_overheads
from tinyconv import UnsupportedError, cache
from tinyconv.compiler import entries
from tinyconv.passes import running

# The same examples on every run. HYPOTHESIS_PROFILE=explore tries many new ones.
# Shrinking is off, since each attempt would be a compilation.
COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
COMMON |= {"phases": [Phase.explicit, Phase.generate], "report_multiple_bugs": False}
settings.register_profile("seeded", derandomize=True, max_examples=30, **COMMON)
settings.register_profile("explore", max_examples=300, **COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

torch.set_num_threads(1)

# Each run starts with an empty kernel cache of its own, which its workers and children inherit.
if "PYTEST_XDIST_WORKER" not in os.environ:
    CACHE = tempfile.TemporaryDirectory(prefix="tinyconv-tests-", ignore_cleanup_errors=True)
    os.environ["TINYCONV_CACHE_DIR"] = CACHE.name
    os.environ.pop("TINYCONV_CACHE_MB", None)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a device")


def pytest_collection_modifyitems(items):
    # Properties are the longest tests. If they came last, one worker would finish them alone.
    items.sort(key=lambda item: not is_hypothesis_test(item.obj))


def pytest_collection_finish():
    cut_overheads()


def pytest_terminal_summary(terminalreporter):
    total = Tally()
    for report in chain.from_iterable(terminalreporter.stats.values()):
        for route, *outcome in dict(getattr(report, "user_properties", ())).get("cases", ()):
            total.add(route, Outcome(*outcome))
    if total.routes:
        terminalreporter.section("fuzzed cases that ran through tinyconv")
        terminalreporter.write_line(str(total))


@pytest.fixture
def tally(record_property):
    """Gives a test a count of its fuzzed cases, which the run's summary adds up by route."""
    yield (own := Tally())
    cases = [(route, *case) for route, counts in own.routes.items() for case in counts.elements()]
    record_property("cases", cases)


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def careful_compiler(request, monkeypatch):
    """Every pass is verified, and no test meets a program that another cached under a mock."""
    monkeypatch.setattr(running, "verify_last", verify_every_stage)
    monkeypatch.setattr(entries, "key_of", partial(cache.key_of, request.node.nodeid))


@pytest.fixture
def fewer_onnx_ops(monkeypatch):
    """Takes away Sinh, Cosh, Tan and Det, and dilation from AveragePool, to have obstacles."""
    from tinyconv.frontends.onnx.importer import CONVERTERS

    def undilated(call, convert=CONVERTERS["AveragePool"]):
        if call.get("dilations"):
            raise UnsupportedError("an average pool cannot be dilated")
        return convert(call)

    monkeypatch.setitem(CONVERTERS, "AveragePool", undilated)
    for op_type in ("Sinh", "Cosh", "Tan", "Det"):
        monkeypatch.delitem(CONVERTERS, op_type)
