import pytest
import torch

from tinyconv.dynamo import planning


@pytest.fixture(autouse=True)
def programs(monkeypatch, rng):
    """The programs compiled during a test."""
    torch.compiler.reset()
    made, real = [], planning.compile

    def recording(*args, **kwargs):
        made.append(real(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(planning, "compile", recording)
    return made
