import pytest
import torch

from tinyconv.dynamo import running, symbolic


@pytest.fixture(autouse=True)
def programs(monkeypatch, rng):
    """The programs compiled during a test."""
    torch.compiler.reset()
    made, real = [], running.compile

    def recording(*args, **kwargs):
        made.append(real(*args, **kwargs))
        return made[-1]

    for module in (running, symbolic):
        monkeypatch.setattr(module, "compile", recording)
    return made
