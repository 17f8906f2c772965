"""`torch.compile` keeps torch's aliasing, strides, state and random numbers, or hands back."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from tests.dynamo.test_backend import caught, compiled
from tests.fuzzing.routes import placement
from tests.helpers import Lambda, assert_close
from tinyconv.dynamo import backend

pytestmark = pytest.mark.filterwarnings("error:tinyconv")
WEIGHT = torch.randn(3, 2, 3, generator=torch.Generator().manual_seed(1))
TOKEN = nn.Parameter(torch.linspace(-1, 1, 8))


@torch.no_grad()
def assert_same_meaning(function, *makers, fast=None):
    """Each maker gives arguments. They are passed twice, since a first call is only recorded."""
    fast = fast or compiled(function)
    for seed, make in enumerate([maker for maker in makers for _ in range(2)]):
        seen = []
        for call in (function, fast):
            torch.manual_seed(seed)
            arguments = make()
            seen.append([*arguments, *call(*arguments), torch.rand(1)])
        for want, got in zip(*seen, strict=True):
            assert_close(got.detach(), want.detach())
        assert placement(seen[1]) == placement(seen[0])


def signal():
    return [torch.randn(1, 2, 8)]


def test_arguments_that_overlap_only_later(programs):
    def step(recent, window):
        recent.mul_(0.5)
        return (functional.conv1d(window, WEIGHT),)

    def windows(offset):
        whole = torch.randn(1, 2, 16)
        return whole[..., :8], (whole if offset else whole.clone())[..., offset : offset + 8]

    assert_same_meaning(step, *(lambda offset=offset: windows(offset) for offset in (0, 8, 3, 5)))
    assert programs


def test_an_argument_that_overlaps_a_weight(programs):
    conv = nn.Conv1d(2, 2, 3)
    before = conv.weight.detach().clone()

    def step(x):
        return (conv(x.mul_(2)),)

    def own_weight():
        return [conv.weight.data.copy_(before)]

    fast = compiled(step)
    with torch.no_grad():
        for make in [lambda: [before.clone()]] * 2 + [own_weight] * 2:
            assert_close(fast(*make())[0], step(*make())[0])


def across_a_break(x):
    maps = functional.conv1d(x, WEIGHT)
    scores = maps[:, 2]
    torch._dynamo.graph_break()
    scores.sigmoid_()
    return (maps,)


def slices_written(x):
    y = functional.conv1d(x, WEIGHT)
    row, out = y[:, 0], torch.zeros(1, 3, 6)
    y[..., ::2] *= 2
    out[:, 1:] = y[:, :2].tanh()
    return row + 1, out, y.unsqueeze_(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (functional.conv1d(x, WEIGHT), x[..., 5:], x),
        lambda x: (x * 1.0, x + 0, x.clone(), x.contiguous(), x.float(), torch.ones(2)),
        lambda x: (y := x.tanh(), y.mT, y.view(-1), y, *y.chunk(2, 1), y[0, 0].expand(3, 8)),
        lambda x: (x.mT.sin(), x.mT.sin().reshape(-1), x.as_strided((2, 2), (1, 3), 1) + 1),
        lambda x: (torch.vmap(lambda row: row.sin() * row.sum(), 1, 2)(x),),
        lambda x: (functional.pad(TOKEN[None], (1, 2)), TOKEN[None].reshape(8, 1), x + TOKEN),
        across_a_break,
        slices_written,
    ],
    ids=[
        "input views",
        "identities",
        "result views",
        "strides",
        "vmap",
        "weights",
        "break",
        "slices",
    ],
)
def test_results_share_memory_as_in_torch(function, programs):
    assert_same_meaning(function, signal)
    assert programs


def test_channels_last_decides_strides_and_what_a_write_reaches(programs):
    layers = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(4, 8, 3), nn.ReLU())

    def function(x):
        y = layers(x)
        y.flatten(1).add_(1)  # a view only where y is channels-first
        return y, functional.interpolate(x, scale_factor=(20, 2.1))

    def channels_last():
        return [torch.randn(2, 6, 7, 4).permute(0, 3, 1, 2)]

    assert_same_meaning(function, lambda: [torch.randn(2, 4, 6, 7)], channels_last)
    assert any(port.order == (0, 2, 3, 1) for p in programs for port in p.outputs)


def test_random_ops_follow_torchs_generator():
    weight = nn.Parameter(torch.randn(8))

    def function(x):
        torch.rand(3)  # unused, but it moves the generator
        dropped = functional.scaled_dot_product_attention(*[weight.view(1, 2, 4)] * 3, None, 0.5)
        return x * functional.dropout(weight), x + dropped.sum(), x.sin().uniform_()

    fast = compiled(function)
    (message,) = caught(lambda: assert_same_meaning(function, signal, fast=fast))
    assert "uniform_: it writes in place" in message


@pytest.mark.parametrize("kind", [nn.InstanceNorm1d, nn.BatchNorm1d])
@torch.no_grad()
def test_norms_in_training_keep_their_statistics(kind):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), kind(2, track_running_stats=True))
    twin, fast, x = copy.deepcopy(model), compiled(model), torch.randn(3, 2, 9) + 5
    messages = caught(lambda: assert_close(fast(x), twin(x)))
    assert ("_norm: it writes in place" in "".join(messages)) == (kind is nn.InstanceNorm1d)
    for got, want in zip(model.buffers(), twin.buffers(), strict=True):
        assert_close(got, want)


def with_gradients_inside(x, weight):
    with torch.enable_grad():
        return x * weight


def written_with_gradients(x, weight):
    with torch.enable_grad():
        x[0] = weight[0]
    return x


def a_new_leaf(x, weight):
    return torch.full((8,), 2.0, requires_grad=True)


@pytest.mark.parametrize("function", [with_gradients_inside, written_with_gradients, a_new_leaf])
@torch.no_grad()
def test_gradients_asked_for_inside(function):
    fast, weight, results = compiled(function), nn.Parameter(torch.randn(8)), []
    caught(lambda: results.append(fast(torch.randn(8), weight)))
    assert all(result.requires_grad for result in results)


def test_a_forward_that_turns_gradients_off_is_compiled(programs):
    conv, x = nn.Conv1d(2, 3, 3), torch.randn(1, 2, 8)

    def forward(x, mode):
        with mode():
            return conv(x) * 2

    for mode in (torch.no_grad, torch.inference_mode):
        fast = partial(compiled(forward), mode=mode)
        assert_close(fast(x), 2 * conv(x).detach())
        assert not fast(x).requires_grad
    assert len(programs) == 2


@torch.no_grad()
def test_tangents_are_not_dropped():
    fast, x = compiled(torch.sin), torch.randn(8)
    fast(x)
    with forward_ad.dual_level():
        results = []
        caught(lambda: results.append(fast(forward_ad.make_dual(x, torch.ones(8)))))
        assert_close(forward_ad.unpack_dual(results[-1]).tangent, x.cos())


def test_the_first_call_is_torchs_own_in_composite_ops_too():
    def function(x):
        return (x.add_(torch.fft.hfft(torch.fft.rfft(x))),)

    caught(lambda: assert_same_meaning(function, signal))
    saved = torch.randn(2, 4)
    loss = (saved * nn.Parameter(torch.randn(4))).sum()
    compiled(lambda x: x.flatten().mul_(2))(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_each_result_is_made_in_torchs_mode():
    def function(x, state):
        with torch.inference_mode():
            inside = state.add_(x).sin()
        return inside, (x * 2).flatten()

    fast, state = compiled(function), torch.inference_mode()(torch.randn)(2, 4)
    for _ in range(2):
        inside, outside = fast(torch.randn(2, 4), state)
        assert inside.is_inference() and not outside.is_inference()
        assert outside.add_(TOKEN).requires_grad


def test_a_write_to_a_broadcast():
    def function(x):
        copies = (y := x * 2).expand(3, 2, 8)
        copies[..., [0]] = 1.5
        return y, copies + 1

    fast = compiled(function)
    caught(lambda: assert_same_meaning(function, signal, fast=fast))


def test_a_write_that_no_schema_declares():
    def function(x, mean, variance):
        return (torch.batch_norm_update_stats(x, mean, variance, 0.1)[0] + mean,)

    caught(lambda: assert_same_meaning(function, lambda: [*signal(), *torch.rand(2, 2)]))


@torch.no_grad()
def test_an_unused_op_still_raises():
    fast = compiled(lambda x: (torch.linalg.cholesky(x), x + 1)[1])
    caught(lambda: fast(torch.eye(3)))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(3))


def switches_gradients_on(x):
    torch.set_grad_enabled(True)
    return x + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (switches_gradients_on, "changes one of torch's settings"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond has an effect"),
        (lambda x: x[x > 0].sum() + x, "depends on the data"),
        (lambda x: x * x.sum().item(), "depends on the data"),
        (lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1], "has an effect"),
    ],
)
def test_what_a_trace_cannot_hold_runs_in_torch_with_one_warning(function, reason, programs):
    fast, inputs = torch.compile(function, backend="tinyconv", fullgraph=True), torch.rand(2, 8)

    def call():
        for x in (inputs[0], -inputs[1]):
            seen = []
            for either in (function, fast):
                with torch.no_grad():
                    seen.append((either(x), torch.is_grad_enabled()))
            assert torch.equal(seen[0][0], seen[1][0]) and seen[0][1] == seen[1][1]

    (message,) = caught(call)
    assert reason in message
    assert not programs or "the rest is compiled" in message


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_size_from_the_data_inside_one_op(dynamic):
    def step(x):
        repeats = x[:, 0].argmax().eq(torch.arange(x.shape[0])) * x.shape[0] + 1
        return (x.repeat_interleave(repeats, 0, output_size=2 * x.shape[0]) + 1,)

    fast = torch.compile(step, backend="tinyconv", dynamic=dynamic)
    caught(lambda: assert_same_meaning(step, lambda: [torch.randn(6, 4)], fast=fast))


@torch.no_grad()
def test_a_custom_op_runs_once_a_call():
    calls = []

    @torch.library.custom_op("tinyconv_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x + len(calls)

    counted.register_fake(torch.empty_like)
    module = Lambda(lambda x: x * counted(module.weight))
    module.weight, x = nn.Parameter(torch.randn(4)), torch.randn(4)
    fast = compiled(module)
    caught(lambda: assert_close(fast(x), x * (module.weight + len(calls))))
    assert len(calls) == 2


@torch.no_grad()
def test_numbers_that_vary():
    fast = torch.compile(lambda x, gain, n: (x * gain)[:n], backend="tinyconv", dynamic=True)
    for gain, n in [(0.5, 3), (0.25, 3), (0.25, 4), (0.5, 3)]:
        assert_close(fast(x := torch.randn(6), gain, n), (x * gain)[:n])


@pytest.mark.parametrize("meet_in_backend", [False, True])
def test_first_calls_from_several_threads_leave_torch_alone(meet_in_backend, programs):
    module, barrier = nn.Conv2d(3, 4, 3, padding=1), threading.Barrier(4, timeout=300)
    frames = []

    def shared_frame(*arguments):
        if meet_in_backend and not programs:
            barrier.wait()
        return frames[0](*arguments)

    def sharing_backend(graph, inputs):
        """Dynamo may compile the frame once for each thread, which would hide their race."""
        frames.append(backend(graph, inputs))
        return shared_frame

    fast = torch.compile(module, backend=sharing_backend, dynamic=True)

    @torch.no_grad()
    def first_call(size):
        x = torch.randn(2, 3, size, size + 20)
        barrier.wait()
        assert_close(fast(x), module(x))

    list(ThreadPoolExecutor(4).map(first_call, range(6, 10)))
    assert not (torch.compiler.is_compiling() or torch.compiler.is_exporting())
    with torch.no_grad():
        assert_close(fast(x := torch.randn(2, 3, 11, 5)), module(x))
    assert torch.backends.mkldnn.enabled and len(programs) == 1
