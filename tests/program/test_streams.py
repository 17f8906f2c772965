"""Signals in chunks, against torch on the whole signal."""

import copy
import itertools
import pickle
import resource
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.helpers import Lambda, assert_close, graph_of, slow_except

SIGNAL = ("n", 4, "t")
CUDA = {"target": "cuda", "emulate": not torch.cuda.is_available()}


def compiled(module, **options):
    graph = tc.from_torch(
        module.eval().requires_grad_(False), torch.randn(1, 4, 48), shapes=[SIGNAL]
    )
    return tc.compile(graph, checked=True, **options)


def pieces(stream, x, lengths, dim=-1):
    ends = itertools.takewhile(
        lambda at: at < x.shape[dim], itertools.accumulate(itertools.cycle(lengths))
    )
    return [*map(stream.push, x.tensor_split(list(ends), dim)), stream.flush()]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@cache
def vocoder(target="cpu"):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv1d(4, 32, 7, padding=3, padding_mode="reflect"),
        nn.ConvTranspose1d(32, 16, 8, 4, 2),
        Residual(nn.ELU(), nn.Conv1d(16, 16, 3, padding=9, dilation=9)),
        nn.Conv1d(16, 2, 4, 2, 1),
    )
    return module, compiled(module, **(CUDA if target == "cuda" else {}))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_any_chunks_join_to_the_whole(target):
    module, program = vocoder(target)
    stream = program.stream()
    for lengths, shape in [((1,), (1, 4, 12)), ((0, 7, 2), (2, 4, 31)), ((500,), (1, 4, 4))]:
        x = torch.randn(shape)
        assert_close(torch.cat(pieces(stream, x, lengths), -1), module(x))


LAYERS = {
    "gaps": lambda: nn.ConvTranspose1d(4, 4, 2, 5, 1, 3),
    "skips": lambda: nn.Conv1d(4, 4, 2, 7),
    "replicate": lambda: nn.ReplicationPad1d((3, 5)),
    "max": lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True),
    "average": lambda: nn.AvgPool1d(4, 3, 2, count_include_pad=False),
    "linear": lambda: nn.Upsample(scale_factor=2.5, mode="linear"),
    "nearest": lambda: nn.Upsample(scale_factor=1.5),
    "difference": lambda: Lambda(lambda x: x[..., 3:] - x[..., :-3]),
    "thinned": lambda: Lambda(lambda x: x[..., :-2][..., 1::3].repeat_interleave(2, 2)),
    "positions": lambda: Lambda(lambda x: x + torch.arange(x.shape[-1]).sin()),
    "prefix": lambda: Lambda(lambda x: torch.cat([x.new_ones(x.shape[0], 4, 3), x], 2)),
    "frames": lambda: Lambda(
        lambda x: functional.pad(x, (0, -x.shape[-1] % 4)).unflatten(2, (-1, 4)).amax(3)
    ),
    "interleaved": lambda: Lambda(
        lambda x: x.mT.reshape(x.shape[0], 1, -1).softmax(1) * x.mT.flatten(1)[:, None]
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_layer(name):
    module, x = LAYERS[name](), torch.randn(2, 4, 45)
    stream = compiled(module).stream()
    for lengths in [(1,), (5, 0, 2)]:
        assert_close(torch.cat(pieces(stream, x, lengths), -1), module(x))


def test_a_push_gives_all_that_can_no_longer_change():
    module, program = vocoder()
    stream, x, count = program.stream(), torch.randn(1, 4, 60), 0
    lags = []
    for step in range(1, 30):
        count += stream.push(x[..., step - 1 : step]).shape[-1]
        other = torch.cat([x[..., :step], torch.randn(1, 4, 60 - step)], 2)
        assert count == int((module(x) != module(other)).any(1).int().argmax())
        lags.append(step - count / 2)
    assert max(lags) <= stream.latency < max(lags) + 1


def test_a_causal_network_has_no_latency():
    module = nn.Sequential(nn.ZeroPad1d((4, 0)), nn.Conv1d(4, 4, 3, dilation=2))
    stream = compiled(module).stream()
    assert stream.latency == 0
    assert [y.shape[-1] for y in pieces(stream, torch.randn(1, 4, 6), (1, 3, 2))] == [1, 3, 2, 0]


def test_streams_are_independent_and_can_be_reset():
    module, program = vocoder()
    streams, signals = [program.stream() for _ in range(2)], torch.randn(2, 1, 4, 20)
    streams[0].push(torch.randn(3, 4, 9))
    streams[0].reset()
    got = [
        [s.push(x[..., at : at + 5]) for s, x in zip(streams, signals, strict=True)]
        for at in range(0, 20, 5)
    ]
    for stream, x, *own in zip(streams, signals, *got, strict=True):
        assert_close(torch.cat([*own, stream.flush()], 2), module(x))


def test_a_push_that_raises_loses_nothing():
    module, program = vocoder()
    stream, x = program.stream(), torch.randn(1, 4, 20)
    got = [stream.push(x[..., :2])]
    with pytest.raises(tc.InputError, match=r"cannot take n=1, t=2.* t=4"):
        stream.flush()
    with pytest.raises(tc.InputError, match="n=2 in a signal that began with n=1"):
        stream.push(torch.randn(2, 4, 3))
    with pytest.raises(tc.InputError, match="was built for"):
        stream.push(torch.randn(1, 5, 3))
    with pytest.raises(tc.LimitError):
        stream.push(np.broadcast_to(np.float32(0), (1, 4, 1 << 36)))
    assert_close(torch.cat([*got, stream.push(x[..., 2:]), stream.flush()], 2), module(x))


def test_a_stream_refuses_a_backward_pass():
    stream, x = vocoder()[1].stream(), torch.randn(1, 4, 20, requires_grad=True)
    for piece in (stream.push(x), stream.push(x.detach()), stream.flush()):
        with pytest.raises(tc.UnsupportedError, match="a stream has no backward"):
            piece.sum().backward()


def test_an_empty_signal_gives_nothing():
    assert vocoder()[1].stream().flush().shape == (1, 2, 0)


def test_a_signal_cannot_outgrow_a_table(rng):
    table = rng.normal(size=10)
    program = tc.compile(
        graph_of(lambda x: x + x.graph.constant(table)[: x.shape[0]], ("t",)), typical={"t": 4}
    )
    stream, x = program.stream(), rng.normal(size=12)
    assert_close(np.concatenate([stream.push(x[:4]), stream.push(x[4:10])]), x[:10] + table)
    with pytest.raises(tc.InputError, match="t=12"):
        stream.push(x[10:])


def test_rows_of_an_image_with_another_input():
    conv = nn.Conv2d(3, 8, 3, padding=1).requires_grad_(False)
    (module := Lambda(lambda x, gain: (conv(x) * gain, gain + 1))).conv = conv
    x, gain = torch.randn(1, 3, 13, 9), torch.randn(8, 1, 1)
    program = tc.compile(tc.from_torch(module, x, gain, shapes=[(1, 3, "h", "w"), None]))
    with pytest.raises(tc.GraphError, match="along 'h' or 'w'; name one"):
        program.stream()
    stream = program.stream("h")
    got = [*(stream.push(rows, gain) for rows in x.split(4, 2)), stream.flush()]
    assert_close(torch.cat([rows for rows, _ in got], 2), module(x, gain)[0])
    assert_close(got[-1][1], gain + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tc.mean(x, 2, name="culprit"),
        lambda x: tc.instance_norm(x, name="culprit"),
        lambda x: tc.softmax(x, 2, name="culprit"),
        lambda x: tc.flip(x, 2, name="culprit"),
        lambda x: tc.pad(x, (1, 1), "circular", name="culprit"),
        lambda x: tc.slice(x, 2, -3, name="culprit"),
        lambda x: tc.slice(x, 2, 0, 3, name="culprit"),
        lambda x: tc.concat([x, x], 2, name="culprit"),
        lambda x: tc.div(x, x.shape[2], name="culprit"),
        lambda x: tc.flatten(x, 1, name="culprit"),
        lambda x: tc.interpolate(x, x.shape[2] + 1, name="culprit"),
        lambda x: tc.conv(
            x, np.eye(4)[..., None] + [1, 2, 3], stride=2, padding="same", name="culprit"
        ),
    ],
)
def test_a_node_that_needs_the_whole_axis_is_named(function):
    program = tc.compile(graph_of(function, SIGNAL), typical={"t": 9})
    with pytest.raises(tc.UnsupportedError, match="'culprit' cannot stream along t"):
        program.stream()


def test_nothing_to_stream_along():
    with pytest.raises(tc.GraphError, match="no dynamic size"):
        tc.compile(graph_of(tc.relu, (3,))).stream()
    with pytest.raises(tc.GraphError, match="the dynamic sizes are 'n', 't'"):
        vocoder()[1].stream("time")


class Echo(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("history", torch.randn(1, 4, 2))
        self.register_buffer("level", torch.randn(()))

    def forward(self, x):
        x = torch.cat([self.history, x], 2)
        self.history.copy_(x[..., -2:])
        self.level.mul_(0.5).add_(x.mean())
        return self.conv(x) * self.level


@pytest.mark.parametrize("options", [{}, CUDA], ids=["cpu", "cuda"])
@pytest.mark.parametrize("shapes", [None, [(1, 4, "t")]], ids=["fixed", "open"])
@torch.no_grad()
def test_a_written_buffer_is_state(options, shapes):
    module = Echo()
    chunks = [torch.randn(1, 4, length if shapes else 5) for length in (5, 1, 8, 5)]
    program = tc.compile(tc.from_torch(module, chunks[0], shapes=shapes), checked=True, **options)
    stream = pickle.loads(pickle.dumps(program)).stream()
    for _ in range(2):
        eager = copy.deepcopy(module)
        for x in chunks:
            assert_close(stream.push(x), eager(x))
        assert stream.flush().shape == (1, 4, 0)


def test_flush_uses_the_values_that_were_pushed(rng):
    weight, x, gain = (rng.normal(size=shape).astype("f") for shape in [(2, 2, 3), (1, 2, 4), ()])
    program = tc.compile(graph_of(lambda x, g: tc.conv(x, weight, padding=1) * g, (1, 2, "t"), ()))
    want = functional.conv1d(torch.tensor(x), torch.tensor(weight), padding=1) * float(gain)
    for convert in (np.array, torch.tensor):
        stream, given = program.stream(), [convert(x), convert(gain)]
        first = stream.push(*given)
        given[0][...] = given[1][...] = 100
        assert_close(np.concatenate([first, stream.flush()], -1), want)


def test_state_is_refused_after_a_users_pass():
    program = tc.compile(
        tc.from_torch(Echo(), torch.randn(1, 4, 5)), passes=[lambda network: network]
    )
    for own in (program, pickle.loads(pickle.dumps(program))):
        with pytest.raises(tc.UnsupportedError, match="passes of your own"):
            own.stream()


def test_the_graph_for_a_chunk_can_be_read():
    stream = vocoder()[1].stream()
    assert "= queue(" in stream.dump("stream") and "queue0[" in stream.dump()
    with pytest.raises(tc.UnsupportedError, match="its program can"):
        pickle.dumps(stream)


@pytest.mark.parametrize("pushes", slow_except([3000, 180_000], 3000))
def test_a_long_signal_takes_constant_memory_and_stays_right(pushes):
    """180,000 chunks of 20 ms are an hour."""
    _, program = vocoder()
    stream, x = program.stream(), torch.randn(1, 4, 20)

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * resource.getpagesize()

    early = [stream.push(x) for _ in range(20)][-1]
    before = resident()
    for _ in range(pushes):
        late = stream.push(x)
    assert resident() - before < 4 << 20
    assert_close(late, early)
