"""Runs layers and small networks on hostile values, with the default algorithms.

Compiling costs far more than a call, so each program gets every kind of input.
"""

import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np
import torch

import tinyconv as tc
from tests.fuzzing.hostile_networks import Network
from tests.fuzzing.hostile_values import draw_input, pick, trials
from tests.fuzzing.sizes import CUDA, as_tuple
from tests.fuzzing.windows import assert_each_window, expect_gradients, expect_result
from tests.helpers import ARCHES, compile_everything, export_onnx
from tinyconv.compiler.core import Compiled
from tinyconv.dynamo import choosing
from tinyconv.runtime.cpu import weights

WINOGRAD = "with winograd"
LEAST_WINOGRAD = 0.2  # the share of each route on the CPU for which "auto" must choose it


def draw_options(rng):
    return {
        "arch": pick(rng, None, *ARCHES),
        "threads": pick(rng, 1, 2),
        "layout": pick(rng, *["auto"] * 4, "NCHW", "NHWC"),
        "checked": rng.random() < 0.3,
    }


def compile_for(graph, rng, target, **more):
    options = draw_options(rng)
    if target:
        del options["arch"], options["threads"]
    return tc.compile(graph, **options, **target, **more)


def check_results(network, run, shapes=None):
    rng = network.rng
    for signal, fills in trials(rng):
        x = draw_input(rng, pick(rng, *shapes or [network.shape]), signal, fills)
        kind, weights = network.weights_for_a_call()
        got = run(x, *weights.values()) if network.is_passed else run(x)
        what = f"{signal} input of {tuple(x.shape)} with {fills}, {kind} filters"
        assert_each_window(got, expect_result(network, x, kind, weights), what)


def check_gradients(network, run):
    """`run` gives the gradients of the input and of any passed weights."""
    rng, result = network.rng, network(torch.zeros(network.shape)).shape
    for signal, fills in trials(rng):
        in_x, in_cotangent = pick(rng, (fills, []), ([], fills), ([], fills))
        x = draw_input(rng, network.shape, signal, in_x)
        cotangent = draw_input(rng, result, signal, in_cotangent)
        kind, weights = network.weights_for_a_call()
        expected = expect_gradients(network, x, kind, weights, cotangent)
        passed = weights.values() if network.is_passed else ()
        what = f"{signal} input with {in_x}, cotangent with {in_cotangent}, {kind} filters"
        for number, got in enumerate(as_tuple(run(x, *passed, cotangent))):
            assert_each_window(got, expected[number], f"gradient {number}, {what}")


def with_fixed_sizes(network, **target):
    check_results(network, compile_for(network.graph(), network.rng, target))


def with_dynamic_sizes(network, **target):
    rng, (batch, channels, *sides) = network.rng, network.shape
    names = "dhw"[3 - network.rank :]
    typical = dict(zip(("n", *names), (batch, *sides), strict=True))
    program = compile_for(network.graph(("n", channels, *names)), rng, target, typical=typical)
    others = [
        (pick(rng, 1, 2), channels, *(side + int(rng.integers(6)) for side in sides))
        for _ in range(3)
    ]
    check_results(network, program, [network.shape, *others])


def as_a_stream(network, **target):
    rng, (*fixed, length) = network.rng, network.shape
    program = compile_for(network.graph((*fixed, "t")), rng, target, typical={"t": length})
    stream = program.stream()

    def run(x, *weights):
        cuts = sorted(rng.integers(0, x.shape[-1] + 1, pick(rng, 0, 1, 2, 5)).tolist())
        pieces = [stream.push(chunk, *weights) for chunk in x.tensor_split(cuts, -1)]
        return torch.cat([*pieces, stream.flush()], -1)

    check_results(network, run, [network.shape, (*fixed, 2 * length + 1)])


def imported(network):
    inputs = torch.zeros(network.shape), *(network.constants.values() if network.is_passed else ())
    inputs = tuple(x.detach() for x in inputs)
    if network.rng.random() < 0.5:
        graph = tc.from_torch(network.eval(), *inputs)
    else:
        graph = tc.from_onnx(export_onnx(network.eval(), inputs, do_constant_folding=False))
    check_results(network, compile_for(graph, network.rng, {}))


def differentiated(network, **target):
    check_gradients(network, compile_for(tc.grad(network.graph()), network.rng, target))


@contextmanager
def wholly_compiled(network):
    """The backend warns of whatever it leaves to torch."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tinyconv")
        yield compile_everything(network)


def through_torch_compile(network):
    with wholly_compiled(network) as compiled:
        check_results(network, compiled)


def trained(network):
    @torch.enable_grad()
    def run(*tensors):
        leaves = [x.clone().requires_grad_() for x in tensors[:-1]]
        weights = [] if network.is_passed else network.parameters()
        return torch.autograd.grad(compiled(*leaves), [*leaves, *weights], tensors[-1])

    with wholly_compiled(network) as compiled:
        check_gradients(network, run)


@contextmanager
def programs_made():
    made, real = [], Compiled.__init__

    def recording(program, *args, **kwargs):
        real(program, *args, **kwargs)
        made.append(program)

    with mock.patch.object(Compiled, "__init__", recording):
        yield made


@contextmanager
def kernels_of_plans():
    """Gives a list of the kernels that torch.compile makes, by name. It makes no `Program`."""
    names, real = [], weights.stored_weights

    def recording(module, cpu):
        names.extend(kernel.name for kernel in module.kernels)
        return real(module, cpu)

    uncached = mock.patch.object(choosing, "call_key", return_value=None)
    with mock.patch.object(weights, "stored_weights", recording), uncached:
        yield names


def uses_winograd(program):
    return any("winograd" in (node.algorithm or "") for node in program.last_graph.nodes)


class Check:
    """Draws a network with up to `steps` steps, and says whether "auto" gave it Winograd."""

    def __init__(self, run, steps, **traits):
        self.run, self.steps, self.traits = run, steps, traits

    def draw(self, seed):
        # Each route has networks of its own, so that a run sees more of them.
        rng = np.random.default_rng([seed, [*HOSTILE_ROUTES.values()].index(self)])
        return Network(rng, pick(rng, *self.steps), **self.traits)

    def __call__(self, case):
        with programs_made() as programs, kernels_of_plans() as kernels:
            self.run(network := self.draw(case.seed))
        called = programs[1:] if network.streams else programs  # chunks have a program of their own
        in_plan = not programs and any("winograd" in name for name in kernels)
        return WINOGRAD if in_plan or any(map(uses_winograd, called)) else "compiled"


ONE, SEVERAL, ANY = [1], [2, 3, 4], [1, 1, 2, 3]
HOSTILE_ROUTES = {
    "hostile layer": Check(with_fixed_sizes, ONE),
    "hostile network": Check(with_fixed_sizes, SEVERAL),
    "hostile dynamic": Check(with_dynamic_sizes, ANY),
    "hostile stream": Check(as_a_stream, ANY, streams=True),
    "hostile import": Check(imported, ANY),
    "hostile compile": Check(through_torch_compile, ANY),
    "hostile grad": Check(differentiated, ONE),
    "hostile training": Check(trained, ONE),
    "hostile cuda": Check(partial(with_fixed_sizes, **CUDA), ANY, is_small=True),
    "hostile cuda dynamic": Check(partial(with_dynamic_sizes, **CUDA), ANY, is_small=True),
    "hostile cuda grad": Check(partial(differentiated, **CUDA), ONE, is_small=True),
}
