"""Random programs of branches, loops and masks, against eager torch.

A value is (rows, channels, length), and its rows come and go. Its elements are small integers,
so no rounding can flip a choice, and results must be exact. A program is drawn as a function that
takes the library to run in: `InTorch` computes at once, and `InTinyconv` builds a graph.
"""

import random
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional

import tinyconv as tc
from tests.fuzzing.sizes import CUDA
from tests.helpers import saved_and_loaded

LARGEST = 9  # of an element, after each step
MOST_ROWS = 40


class InTorch:
    concat, sum, amax, clip, flip = map(
        staticmethod, (torch.cat, torch.sum, torch.amax, torch.clip, torch.flip)
    )
    permute, where, unique, nonzero = map(
        staticmethod, (torch.permute, torch.where, torch.unique, torch.nonzero)
    )
    scatter_add = staticmethod(torch.scatter_add)

    def conv(self, x, weight, **options):
        return functional.conv1d(x, torch.tensor(weight), **options)

    def conv_transpose(self, x, weight, **options):
        return functional.conv_transpose1d(x, torch.tensor(weight), **options)

    def linear(self, x, weight):
        return functional.linear(x, torch.tensor(weight))

    def cast(self, x, dtype):
        return x.to(getattr(torch, dtype))

    def expand(self, x, shape):
        return x.expand(shape)

    def measure(self, x, hint):
        return int(x)

    def order(self, x, descending):
        return x.sort(descending=descending, stable=True)[1]

    def top(self, x, k):
        return x.sort(descending=True, stable=True)[1][:k]

    def cond(self, predicate, if_true, if_false, x):
        return if_true(x) if predicate else if_false(x)

    def while_loop(self, test, body, state):
        while test(*state):
            state = body(*state)
        return state

    def scan(self, step, state, xs, reverse):
        ys = torch.empty_like(xs)
        for row in range(len(xs))[:: -1 if reverse else 1]:
            state, ys[row] = step(state, xs[row])
        return state, ys


class InTinyconv:
    def __getattr__(self, name):
        return getattr(tc, name)

    def order(self, x, descending):
        return tc.sort(x, descending=descending)[1]

    def top(self, x, k):
        return tc.topk(x, x[:k].shape[0])[1]

    def scan(self, step, state, xs, reverse):
        return tc.scan(step, state, xs, reverse=reverse)


class Control:
    """A seed's program. Each drawing method gives a function `step(lib, x, outer)`.

    `outer` is a (channels, length) value from around the step, which regions must capture.
    """

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.lines, self.depth = self.random.choice, [], 0
        self.channels, self.length = self.pick([1, 2, 3, 8, 17]), self.pick([1, 2, 5, 8, 19])
        self.rows = self.pick(["n", "n", 1, 6, 23])
        self.steps = self.block(self.random.randint(2, 4))

    def __str__(self):
        return "\n".join([f"x: {self.rows, self.channels, self.length}", *self.lines])

    def __call__(self, lib, x, outer):
        y = self.steps(lib, x, outer)
        return y, lib.sum(y, 0)

    def note(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def nested(self, text):
        self.note(text)
        self.depth += 1
        yield
        self.depth -= 1

    def weight(self, *shape):
        return self.rng.integers(-2, 3, shape).astype("float32")

    def block(self, count):
        layers = [self.conv, self.conv_along_rows, self.linear, self.capture]
        counts = [self.mask, self.mask, self.cut, self.repeat, self.top, self.order, self.group]
        regions = [self.cond, self.cond, self.scan, self.loop] if self.depth < 2 else []
        steps = [self.pick(layers + counts + regions)() for _ in range(count)]

        def run(lib, x, outer):
            for step in steps:
                x = lib.clip(step(lib, x, outer), -LARGEST, LARGEST)
            return x

        return run

    def conv(self):
        taps = self.pick([1, 3, 5])
        weight = self.weight(self.channels, self.channels, taps)
        self.note(f"conv of {taps} taps")
        return lambda lib, x, _: lib.conv(x, weight, padding=taps // 2)

    def conv_along_rows(self):
        kind, stride = self.pick(["conv", "conv_transpose"]), self.pick([1, 2])
        weight = self.weight(self.channels, self.channels, 3)
        self.note(f"{kind} along the rows, stride {stride}")

        def step(lib, x, outer):
            signal = lib.permute(lib.concat([x[:MOST_ROWS], outer[None]]), (2, 1, 0))
            y = getattr(lib, kind)(signal, weight, stride=stride, padding=1)
            return lib.permute(y, (2, 1, 0))[1:]

        return step

    def linear(self):
        weight = self.weight(self.length, self.length)
        self.note("linear")
        return lambda lib, x, _: lib.linear(x, weight)

    def capture(self):
        self.note("add the outer value, and the sum of the rows")
        return lambda lib, x, outer: x + outer - lib.sum(x, 0)

    def mask(self):
        least, by_indices = self.pick([-4, 0, 0, 2, LARGEST]), self.random.random() < 0.3
        self.note(f"keep the rows above {least}{', by nonzero' if by_indices else ''}")

        def step(lib, x, _):
            kept = x[:, 0, 0] > least
            # The same mask twice must give sizes that agree.
            return x[lib.nonzero(kept)[:, 0]] if by_indices else x[kept] - lib.flip(x[kept], (2,))

        return step

    def cut(self):
        ends = self.pick(["start", "end", "both"])
        self.note(f"slice the rows at values: {ends}")

        def step(lib, x, outer):
            first, last = (lib.cast(outer[place, place], "int64") for place in (0, -1))
            return x[first:] if ends == "start" else x[:last] if ends == "end" else x[first:last]

        return step

    def repeat(self):
        hint = self.pick([0, 1, 5, 300])
        self.note(f"append copies of the outer value, planned for {hint}")

        def step(lib, x, outer):
            count = lib.measure(lib.sum(lib.cast(x[:3, 0, 0] > 0, "int64")), hint)
            return lib.concat([x, lib.expand(outer, (count, *outer.shape))])

        return step

    def top(self):
        k = self.pick([1, 3, 20])
        self.note(f"keep the top {k} rows")
        return lambda lib, x, _: x[lib.top(x[:, 0, -1], k)]

    def order(self):
        descending = self.random.random() < 0.5
        self.note(f"sort the rows, descending={descending}")
        return lambda lib, x, _: x[lib.order(x[:, -1, 0], descending)]

    def group(self):
        self.note("add up the rows that start alike")

        def step(lib, x, outer):
            keys, groups = lib.unique(x[:, 0, 0], return_inverse=True)
            places = lib.expand(groups[:, None, None], x.shape)
            return lib.scatter_add(keys[:, None, None] + outer, 0, places, x)

        return step

    def cond(self):
        on_rows, least = self.random.random() < 0.4, self.pick([0, 0, 1, 3])
        with self.nested(f"if the {'count' if on_rows else 'sum'} of the rows > {least}:"):
            then = self.block(self.pick([1, 2]))
            if on_rows:  # Only this side may take a maximum.
                self.note("less the largest row")
        with self.nested("else:"):
            otherwise = self.block(self.pick([0, 1, 2]))

        def step(lib, x, outer):
            def if_true(x):
                return then(lib, x - lib.amax(x, 0) if on_rows else x, outer)

            predicate = x.shape[0] > least if on_rows else lib.sum(x) > least
            if isinstance(predicate, bool):
                return if_true(x) if predicate else otherwise(lib, x, outer)
            return lib.cond(predicate, if_true, lambda x: otherwise(lib, x, outer), x)

        return step

    def scan(self):
        reverse = self.random.random() < 0.3
        with self.nested(f"scan the rows, reverse={reverse}:"):
            body = self.block(self.pick([0, 1, 2]))

        def step(lib, x, outer):
            def each(state, row):
                inner = body(lib, lib.concat([state[None], row[None], outer[None]]), row)
                return lib.clip(lib.sum(inner, 0), -LARGEST, LARGEST), state - row

            last, rows = lib.scan(each, outer, x[:MOST_ROWS], reverse)
            return rows + last

        return step

    def loop(self):
        with self.nested("loop, as often as the outer value says:"):
            body = self.block(self.pick([1, 2]))

        def step(lib, x, outer):
            def test(left, x):
                return lib.where(lib.sum(x) == 5, left > 3, left > 0)

            state = outer[0, 0], x
            return lib.while_loop(test, lambda left, x: (left - 2, body(lib, x, outer)), state)[1]

        return step

    def graph(self):
        graph = tc.Graph()
        x = graph.input("x", (self.rows, self.channels, self.length))
        for result in self(InTinyconv(), x, graph.input("outer", (self.channels, self.length))):
            graph.output(result)
        return graph

    def calls(self, count):
        """Yields inputs with their results. The second has nothing above 0, to empty the masks."""
        for number in range(count):
            rows = self.rows if self.rows != "n" else [7, 3, 0, 1, 30][number % 5]
            shapes = (rows, self.channels, self.length), (self.channels, self.length)
            highest = 0 if number == 1 else 6
            inputs = [
                self.rng.integers(-6, highest + 1, shape).astype("float32") for shape in shapes
            ]
            yield inputs, [y.numpy() for y in self(InTorch(), *map(torch.tensor, inputs))]


def assert_exact(results, wanted, what):
    for got, want in zip(results, wanted, strict=True):
        assert got.shape == want.shape, f"{what}: shape {got.shape}, not {want.shape}"
        assert np.array_equal(got, want), f"{what}: error {np.abs(got - want).max()}"


def control(case, **options):
    drawn, calls = Control(case.seed), 3 if options else 6
    graph = drawn.graph()
    if case.seed % 4 == 1:
        graph = tc.parse(str(graph), constants=graph)
    options = options or {"arch": drawn.pick([None, None, "x86-64-v3", "x86-64-v2"])}
    program = compiled = tc.compile(graph, checked=True, threads=drawn.pick([1, 2, 3]), **options)
    if case.seed % 4 == 2:
        program = saved_and_loaded(program)
    has_empty = False
    for number, (inputs, wanted) in enumerate(drawn.calls(calls)):
        assert_exact(program(*inputs), wanted, f"call {number}")
        has_empty |= not wanted[0].size
        if case.seed % 4 == 3 and number < 2:
            stage = drawn.pick(compiled.passes[: compiled.passes.index("lower_to_loops")])
            assert_exact(compiled.run_stage(stage, *inputs), wanted, f"call {number} at {stage}")
    return EMPTY if has_empty else "compiled"


EMPTY = "with an empty result"
CONTROL_ROUTES = {"control": control, "control cuda": lambda case: control(case, **CUDA)}
