import pytest
import torch

from tinyconv.dynamo import payoff, running, symbolic


@pytest.fixture(autouse=True)
def programs(monkeypatch, rng):
    """The programs compiled during a test, in which no graph is too small for that."""
    torch.compiler.reset()
    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 0)
    made, real = [], running.compile

    def recording(*args, **kwargs):
        made.append(real(*args, **kwargs))
        return made[-1]

    for module in (running, symbolic):
        monkeypatch.setattr(module, "compile", recording)
    return made
