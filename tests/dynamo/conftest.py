import pytest
import torch

from tinyconv.dynamo import payoff, running


@pytest.fixture(autouse=True)
def programs(monkeypatch, rng):
    """The programs that a test has compiled or found in the cache. No graph is too small."""
    torch.compiler.reset()
    monkeypatch.setattr(payoff, "WORTHWHILE_BYTES", 0)
    made, real = [], running.Runner._load

    def recording(runner, weights):
        if runner not in made:
            made.append(runner)
        return real(runner, weights)

    monkeypatch.setattr(running.Runner, "_load", recording)
    return made
