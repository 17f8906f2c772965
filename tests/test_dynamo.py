"""`torch.compile(model, backend="tinyconv")`."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from tests.helpers import Lambda, assert_close
from tinyconv import dynamo

pytestmark = pytest.mark.filterwarnings("error:tinyconv")


@pytest.fixture(autouse=True)
def programs(monkeypatch, rng):
    """The programs compiled during a test."""
    torch.compiler.reset()
    made, real = [], dynamo.compile

    def recording(*args, **kwargs):
        made.append(real(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(dynamo, "compile", recording)
    return made


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        nn.init.normal_(self.norm.running_mean)

    def forward(self, x):
        return self.norm(self.conv(x)).relu().view(x.shape[0], -1)


def compiled(model):
    return torch.compile(model, backend="tinyconv")


@torch.no_grad()
def agrees(fast, model, shape=(1, 3, 8, 8)):
    x = torch.randn(shape)
    assert_close(fast(x), model(x))


def test_the_entry_point_needs_no_import():
    code = (
        "import sys, torch; f = torch.compile(torch.relu, backend='tinyconv');"
        "assert f(torch.tensor([-1., 2.])).tolist() == [0, 2] and 'tinyconv.program' in sys.modules"
    )
    subprocess.run([sys.executable, "-W", "error:tinyconv", "-c", code], check=True)


def test_instances_and_shapes(programs):
    first, second = Net().eval(), Net().eval()
    for model in (first, second, first, second):
        agrees(compiled(model), model)
    assert len(programs) == 2
    assert len(programs[0].inputs) == 1, "weights and statistics are constants"
    for shape in [(2, 3, 9, 7), (3, 3, 5, 12), (1, 3, 8, 8)]:
        agrees(compiled(first), first, shape)


def test_weights_that_change(programs):
    model = Net().eval()
    agrees(fast := compiled(model), model)
    changes = [
        lambda: model.load_state_dict(Net().state_dict()),
        lambda: model.conv.weight.data.mul_(2),
        lambda: model.conv.bias.detach().numpy().__imul__(-3),
        lambda: setattr(model.conv.weight, "data", torch.randn(8, 3, 3, 3)),
        lambda: (model.train()(torch.randn(4, 3, 8, 8)), model.eval()),
    ]
    for change in changes * 3:
        change()
        agrees(fast, model)
    assert len(programs) == dynamo.MOST_VERSIONS + 1, "in the end, weights are passed on each call"


def test_inference_mode_and_inputs_changed_in_place():
    with torch.inference_mode():
        model = nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(2, 3, 2))
        x = torch.randn(1, 2, 5)
        want = model(changed := x.clone())
        assert_close(compiled(model)(x), want)
        assert torch.equal(x, changed)


def caught(call):
    with warnings.catch_warnings(record=True, action="always") as found:
        call(), call()
    return [str(w.message) for w in found if str(w.message).startswith("tinyconv")]


def test_unsupported_ops_run_in_torch_and_the_rest_is_compiled(programs):
    def forward(x):
        y, order = model.conv(x).tanh().sort(-1)
        top, where = y.cumsum(1).max(1)
        return model.conv(y.sigmoid() + order).flatten(1).sum(1) + (top * where).mean()

    model = Lambda(forward)
    model.conv = nn.Conv2d(3, 3, 3)
    fast = compiled(model)
    (message,) = caught(lambda: agrees(fast, model))
    assert "sort" in message and "cumsum" in message
    kernels = [kernel.name for program in programs for kernel in program.ir().kernels]
    assert sum(name.startswith("direct") for name in kernels) == 2


def test_gradients_come_from_torch(programs):
    model, x = Net().eval(), torch.randn(1, 3, 8, 8)
    fast = compiled(model)
    (message,) = caught(lambda: fast(x).sum().backward())
    assert "needs gradients" in message and not programs
    (want,) = torch.autograd.grad(model(x).sum(), model.conv.weight)
    assert_close(model.conv.weight.grad, 2 * want)


def test_training_mode_without_gradients_updates_the_statistics():
    model, twin, x = Net(), Net(), torch.randn(4, 3, 8, 8)
    twin.load_state_dict(model.state_dict())
    with torch.no_grad():
        fast = compiled(model)
        assert len(caught(lambda: assert_close(fast(x), twin(x)))) == 1
    assert_close(model.norm.running_mean, twin.norm.running_mean)
    assert model.norm.num_batches_tracked == 2
