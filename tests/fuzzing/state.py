"""Random modules that change buffers, attributes and arguments, against the module called in turn.

A call may be refused, but only for a module whose results depend on what earlier calls left in it.
"""

import copy
import pickle
import random
from collections import deque
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.fuzzing.routes import assert_values
from tests.helpers import saved_and_loaded

CHANNELS, LENGTH, CALLS = 3, 6, 5

# Each statement may read and assign `y`, and may write `self` or the argument `cache`.
HARMLESS = [
    "y = self.conv(F.pad(y, (2, 0)))",
    "y = y.tanh()",
    "y = (y * 2).relu_() - 0.5",
    "self.unread.add_(1)",
    "self.unread = self.unread + y.mean(-1, keepdim=True)",
    "self.calls += 1",
    "self.latest = y",
    "self.log.append(y.shape)",
    "self.scratch.copy_(y[..., :1]); y = y + self.scratch",
    "self.gain.data.clamp_(-0.5, 0.5); y = y * self.gain",
    "self.grid = torch.arange(3.0)[:, None] if self.grid is None else self.grid; y = y + self.grid",
    "y = y + cache; cache.mul_(0.5)",
    "cache.copy_(y[..., -1:].tanh())",
    "cache[:, 1:] += y[:, :-1, :1].sin()",
    "y += 0.25",
]
CARRIED = [
    "y = y + self.level.mul_(0.5).add_(y.mean(-1, keepdim=True))",
    "y, self.level = y - self.level, y[..., :1] * 0.5",
    "self.level, self.other = self.other, self.level; y = y * self.level",
    "self.other.data = self.other * -0.5 + 1; y = y + self.other",
    "y = y + self.steps.add_(1) % 3",
    "z = torch.cat([self.history, y], -1); self.history = z[..., -2:].clone(); y = self.conv(z)",
    "z = torch.cat([self.history, y], -1); self.history.copy_(z[..., -2:]); y = self.conv(z)",
]
IN_PYTHON = [
    "self.count += 1; y = y / self.count",
    "self.count += 1; y = -y if self.count > 40 else y",
    "y, self.previous = y + self.previous, y[..., :1].clone()",
    "self.line.append(y[..., :1].clone()); y = y + self.line[0]",
    "y = y - self.memo.setdefault('first', y.mean())",
    "y = y + self.plain.add_(0.5)",
]


class Block(nn.Module):
    def __init__(self, lines):
        super().__init__()
        self.lines, self.conv = lines, nn.Conv1d(CHANNELS, CHANNELS, 3)
        self.gain = nn.Parameter(torch.randn(CHANNELS, 1))
        for name in ("unread", "scratch", "level", "other", "history"):
            self.register_buffer(name, torch.randn(1, CHANNELS, 2 if name == "history" else 1))
        self.register_buffer("steps", torch.tensor(0))
        self.calls, self.count, self.latest, self.grid = 0, 0, None, None
        self.log, self.memo, self.line = [], {}, deque(torch.zeros(8, 1), 8)
        self.previous, self.plain = torch.randn(1, CHANNELS, 1), torch.randn(1)

    def forward(self, y, cache):
        names = {"self": self, "y": y, "cache": cache}
        exec("\n".join(self.lines), {"torch": torch, "F": functional}, names)
        return names["y"]


class Outer(Block):
    def __init__(self, lines, inner):
        super().__init__(lines)
        self.inner = inner

    def forward(self, y, cache):
        return self.inner(super().forward(y, cache), cache)


@dataclass
class Case:
    outer: list
    inner: list

    def has(self, statements):
        return any(line in statements for line in self.outer + self.inner)


def draw_state(seed):
    rng = random.Random(seed)
    lines = rng.sample(HARMLESS, rng.randint(2, 5)) + rng.sample(CARRIED, rng.choice([0, 1, 1, 2]))
    if rng.random() < 0.2:
        lines.append(rng.choice(IN_PYTHON))
    rng.shuffle(lines)
    cut = rng.randint(0, len(lines))
    return Case(lines[:cut], lines[cut:])


def check_calls(call, module, lengths):
    ours = torch.randn(1, CHANNELS, 1)
    theirs = ours.clone()
    for number, length in enumerate(lengths):
        x = torch.randn(1, CHANNELS, length)
        got, want = call(own := x.clone(), ours), module(x, theirs)
        for what, pair in {"result": (got, want), "x": (own, x), "cache": (ours, theirs)}.items():
            assert_values(*pair, f"call {number}, {what}")


def with_state(drawn):
    rng, case = random.Random(drawn.seed), draw_state(drawn.seed)
    torch.manual_seed(drawn.seed)
    module = Outer(case.outer, Block(case.inner)).eval()
    untouched, is_dynamic = copy.deepcopy(module), rng.random() < 0.3
    examples = torch.randn(1, CHANNELS, LENGTH), torch.randn(1, CHANNELS, 1)
    try:
        graph = tc.from_torch(
            module, *examples, shapes=[(1, CHANNELS, "t"), None] if is_dynamic else None
        )
    except tc.UnsupportedError as error:
        assert case.has(IN_PYTHON) and "stream()" in str(error), error
        return "refused"
    assert not case.has(IN_PYTHON), "state in Python was frozen"
    graph = rng.choice([graph, pickle.loads(pickle.dumps(graph)), tc.parse(str(graph), graph)])
    program = tc.compile(graph, checked=True)
    if drawn.seed % 3 == 1:
        program = saved_and_loaded(program)
    lengths = [rng.randint(2, 9) if is_dynamic else LENGTH for _ in range(CALLS)]
    if not case.has(CARRIED):
        check_calls(program, module, lengths)
        return "compiled"
    try:
        check_calls(program, untouched, lengths)
    except tc.UnsupportedError as error:
        assert "keeps state" in str(error), error
    try:
        stream = program.stream()
    except tc.UnsupportedError as error:
        assert is_dynamic and "lose its history" in str(error), error
        return "refused"
    check_calls(stream.push, module, lengths)
    return "compiled"


STATE_ROUTES = {"state": with_state}
