"""`torch.compile(model, backend="tinyconv")`."""

import subprocess
import sys
import warnings
from itertools import pairwise

import pytest
import torch
from torch import nn

import tinyconv as tc
from tests.helpers import Lambda, assert_close
from tinyconv.compiler.options import Options
from tinyconv.dynamo import running

pytestmark = pytest.mark.filterwarnings("error:tinyconv")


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


def options_of(programs):
    return [program._code.options for program in programs]


@pytest.mark.parametrize("freezing", [False, True])
def test_precision_reaches_every_program(freezing, programs):
    model = Net().eval()
    options = {"precision": torch.bfloat16, "freezing": freezing}
    agrees(torch.compile(model, backend="tinyconv", options=options), model)
    agrees(compiled(model), model)
    assert [options.precision for options in options_of(programs)] == ["bfloat16", "float32"]


def test_winograd_can_be_turned_off(programs):
    model = Net().eval()
    agrees(torch.compile(model, backend="tinyconv", options={"winograd": False}), model)
    agrees(compiled(model), model)
    assert [options.winograd for options in options_of(programs)] == [False, True]


def test_an_unknown_precision_is_an_error():
    model = Net().eval()
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="precision is 'int8'"):
        agrees(torch.compile(model, backend="tinyconv", options={"precision": "int8"}), model)


@pytest.mark.slow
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
    assert len(programs) == 1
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
    (program,) = programs
    assert program._code.compilations <= 1 and tc.explain().graphs[0].repacks == 15


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_any_one_element_is_noticed(inference):
    with torch.inference_mode(inference):
        model = nn.Linear(300, 7)
        agrees(fast := compiled(model), model, (1, 300))
        for element in (1, 1234, 2099):
            model.weight.detach().numpy().flat[element] += 50
            agrees(fast, model, (1, 300))


@torch.no_grad()
def test_every_call_gives_the_same_bits():
    fast, x = compiled(Net().eval()), torch.randn(1, 3, 8, 8)
    assert torch.equal(fast(x), fast(x))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.linear(x).tanh()


def test_blocks_that_share_a_forward_are_all_compiled_after_a_graph_break(programs):
    def forward(x):
        for block in blocks:
            torch._dynamo.graph_break()
            x = block(x)
        return x

    blocks = [Block(*pair) for pair in pairwise([*range(2, 13), *[12] * 10])]
    agrees(compiled(forward), forward, (1, 2))
    assert [len(program.inputs) for program in programs] == [1] * 11  # for each pair of widths
    assert all(graph.programs for graph in tc.explain().graphs)


def frozen(model):
    return torch.compile(model, backend="tinyconv", options={"freezing": True})


def test_freezing_still_tells_models_modes_and_their_own_attributes_apart(programs):
    class Scaled(Net):
        gain = 2

        def forward(self, x):
            return super().forward(x) * self.gain

    first, second = Scaled().eval(), Scaled().eval()
    second.conv.stride = (2, 2)
    for model in (first, second, first):
        agrees(frozen(model), model)
    assert len(programs) == 2 and all(len(program.inputs) == 1 for program in programs)
    first.gain = 3
    agrees(fast := frozen(first), first)
    first.load_state_dict(Scaled().state_dict())
    agrees(fast, first)
    first.train()
    with torch.no_grad():
        fast(torch.randn(1, 3, 8, 8) + 3)
    agrees(fast, first.eval())


@torch.inference_mode()
def test_freezing_leaves_out_the_tensors_of_ones_own_modules():
    model = Lambda(lambda x: model.linear(x) + model.shift + model.scale)
    model.linear, model.shift = nn.Linear(4, 4), torch.randn(4)
    model.register_buffer("scale", torch.randn(4))
    fast = frozen(model)
    for tensor in (model.shift, model.scale, model.shift):
        agrees(fast, model, (2, 4))
        tensor.add_(1)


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
        top, where = y.logcumsumexp(1).max(1)
        return model.conv(y.sigmoid() + order).flatten(1).sum(1) + (top * where).mean()

    model = Lambda(forward)
    model.conv = nn.Conv2d(3, 3, 3)
    fast = compiled(model)
    (message,) = caught(lambda: agrees(fast, model))
    assert "sort" in message and "logcumsumexp" in message
    with torch.profiler.profile() as profile, torch.no_grad():
        fast(torch.randn(1, 3, 8, 8))
    names = " ".join(event.name for event in profile.events())
    assert "sort" in names and "conv" not in names


def test_gradients_are_compiled_and_accumulate(programs):
    model, x = Net().eval(), torch.randn(1, 3, 8, 8)
    fast = compiled(model)
    assert not caught(lambda: fast(x).sum().backward()) and programs
    (want,) = torch.autograd.grad(model(x).sum(), model.conv.weight)
    assert_close(model.conv.weight.grad, 2 * want)


def test_training_mode_without_gradients_updates_the_statistics():
    model, twin, x = Net(), Net(), torch.randn(4, 3, 8, 8)
    twin.load_state_dict(model.state_dict())
    with torch.no_grad():
        fast = compiled(model)
        assert not caught(lambda: assert_close(fast(x), twin(x)))
    assert_close(model.norm.running_mean, twin.norm.running_mean)
    assert model.norm.num_batches_tracked == 2


class BrokenBlock(nn.Conv1d):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


def test_blocks_of_many_widths_stay_compiled_within_dynamos_limit(programs):
    model = nn.Sequential(*(BrokenBlock(width, width + 1, 1) for width in range(2, 8)))
    x = torch.randn(1, 2, 4)
    with torch._dynamo.config.patch(recompile_limit=4), torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="tinyconv")(x), model(x))
        assert len(programs) == len(model)


def test_dynamos_settings_stay():
    before = torch._dynamo.config.get_config_copy()
    torch.compile(lambda x: x.relu(), backend="tinyconv")(torch.randn(3))
    assert torch._dynamo.config.get_config_copy() == before


def test_inputs_are_read_rightly_however_they_lie(rng):
    graph = tc.Graph()
    graph.output(graph.input("x", (3, 4)) * 2 + graph.input("y", (3, 4)))
    run = running.Runner(graph, torch.device("cpu"), Options()).loaded
    x = torch.randn(3, 4)
    misaligned = torch.frombuffer(bytearray(49), dtype=torch.float32, offset=1).view(3, 4).copy_(x)
    odd = [torch._neg_view(x), torch._efficientzerotensor(3, 4), x[0].expand(3, 4), misaligned]
    for y in [x.sin(), *odd, torch.randn(4, 3).t(), torch.randn(13)[1:].view(3, 4), x, x.double()]:
        for _ in range(2):
            assert_close(run([x, y])[0], (x * 2 + y).float())
    with pytest.raises(tc.InputError, match="the shapes are"):
        run([x, x[:2]])
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(tc.InputError, match="freed"):
        run([x, freed])
