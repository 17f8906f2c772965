"""Holds gradients against torch.autograd: of layers, of imported modules, and in training.

Rounding can carry a value across a kink, so a module that differs in float32 is tried in float64.
"""

import random
import warnings
from functools import partial

import torch

import tinyconv as tc
from tests.fuzzing.control import LARGEST, Control, InTinyconv, InTorch
from tests.fuzzing.routes import assert_values, how_much_compiled, placement, unless_random
from tests.helpers import compile_everything, graph_of

CHANNELS = [1, 2, 3, 5, 8, 9, 16, 17, 24, 33, 64, 100]


def draw_layer(rng):
    """A function of values, and their shapes."""
    rank = rng.choice([1, 2, 2, 2, 3])

    def each(*options):
        return tuple(rng.choice(options) for _ in range(rank))

    groups = rng.choice([1, 1, 1, 2, 3, 16, 19])
    inputs, outputs = (rng.choice(CHANNELS if groups < 4 else [1, 1, 2, 4]) for _ in range(2))
    size = each(*range(1, [0, 700, 40, 8][rank]))
    x = (rng.choice([1, 2, 3, 8]), groups * inputs, *size)
    if rng.random() < 0.2:
        x = ("n", x[1], *"dhw"[3 - rank :])
    kernel, stride = (
        each(*[[], [1, 2, 3, 5, 7, 11], [1, 2, 3, 3, 4, 5], [1, 2, 3]][rank]),
        each(1, 1, 2, 3),
    )
    padding = rng.choice(["same", "valid", each(0, 1, 2), each((0, 1), (2, 0), (1, 3))])
    options = {
        "stride": stride,
        "padding": padding,
        "dilation": each(1, 1, 1, 2, 3),
        "groups": groups,
    }
    kind, weight = rng.choice(["conv"] * 4 + ["conv_transpose"] * 2 + ["window"] * 2), None
    if kind == "conv":
        weight = (groups * outputs, inputs, *kernel)
        options["padding_mode"] = rng.choice(["zeros"] * 3 + ["reflect", "replicate", "circular"])
        options["algorithm"] = rng.choice(
            ["auto", "auto", "winograd", "winograd", "direct", "im2col"]
        )
    elif kind == "conv_transpose":
        weight = (groups * inputs, outputs, *kernel)
        options["output_padding"] = tuple(rng.randrange(step) for step in stride)
        options["algorithm"] = rng.choice(["auto", "auto", "subpixel", "gemm_col2im"])
    else:
        pool = {"kernel_size": kernel, "stride": stride, "padding": tuple(k // 2 for k in kernel)}
        pool["ceil_mode"] = rng.random() < 0.3
        kind, options = rng.choice(
            [
                ("max_pool", pool | {"dilation": options["dilation"]}),
                ("avg_pool", pool | {"count_include_pad": rng.random() < 0.5}),
                (
                    rng.choice(["adaptive_avg_pool", "adaptive_max_pool"]),
                    {"output_size": each(1, 2, 5)},
                ),
                (
                    "interpolate",
                    {
                        "scale_factor": rng.choice([2, 0.6, 1.5]),
                        "mode": rng.choice(["nearest", "linear", "cubic"]),
                    },
                ),
                (
                    "pad",
                    {
                        "pad": each(-1, 0, 1, 3) + each(0, 2),
                        "mode": rng.choice(["constant", "reflect", "replicate", "circular"]),
                    },
                ),
            ]
        )
    shapes = [x, weight, (groups * outputs,)][: rng.choice([2, 3]) if weight else 1]
    return kind, options, shapes, dict(zip("n" + "dhw"[3 - rank :], (2, *size), strict=True))


def through_a_layer(case, **target):
    """Every fourth is differentiated twice."""
    rng = random.Random(case.seed)
    while True:
        kind, options, shapes, sizes = draw_layer(rng)
        if target and options.get("algorithm") == "winograd":
            options["algorithm"] = "auto"
        dtype = "float64" if case.seed % 8 == 1 else "float32"
        try:
            graph = graph_of(lambda *x: getattr(tc, kind)(*x, **options), *shapes, dtype=dtype)  # noqa: B023
            work = tc.summary(graph, sizes if "n" in shapes[0] else None)
        except (tc.GraphError, tc.UnsupportedError):
            continue
        if work.multiply_adds < (1e6 if target else 3e8) and work.activation_bytes < 1e7:
            break
    for _ in range(1 + (case.seed % 4 == 0)):
        graph = tc.grad(graph)
    target = target or {"threads": 1 + case.seed % 2}
    program = tc.compile(graph, checked=True, typical=work.sizes, **target)
    result = tc.compare(program, blame=False)
    assert result.ok, f"{kind}, {shapes}, {options}\n{result}"
    return "compiled"


def in_either_dtype(check, case):
    try:
        return check(case, case.dtype)
    except AssertionError as error:
        if case.dtype == torch.float64 or "error" not in str(error):
            raise
    check(case, torch.float64)
    return "right in float64"


def through_grad(case, dtype, **target):
    module = case.module().to(dtype)
    inputs = [x.to(dtype) for x in case.inputs(1, ["contiguous"] * 2)]
    try:
        leaves = [x.clone().requires_grad_() for x in inputs]
        with torch.enable_grad():
            results = module(*(x.clone() for x in leaves))
            cotangents = [torch.randn_like(y) for y in results]
            loss = sum((y * dy).sum() for y, dy in zip(results, cotangents, strict=True))
            wanted = torch.autograd.grad(
                loss, [*leaves, *module.parameters()], materialize_grads=True
            )
    except RuntimeError:
        return "refused by torch"
    try:
        module = case.module().to(dtype)
        graph = tc.grad(tc.from_torch(module, *inputs, parameters="inputs"))
    except tc.Error as error:
        reasons = "as it runs", "torch cannot", "through detach"
        assert case.traits or any(reason in str(error) for reason in reasons), error
        return "refused"
    program = tc.compile(graph, checked=case.seed % 2, **target)
    for position, pair in enumerate(
        zip(program(*inputs, *module.parameters(), *cotangents), wanted, strict=True)
    ):
        assert_values(*pair, f"gradient {position}")
    return "compiled"


def one_step(function, module, case, dtype, number):
    """Everything that a step shows. An odd one leaves a result out, or differentiates twice."""
    torch.manual_seed(number)
    leaves = [
        x.to(dtype).requires_grad_(n == 0 or case.seed % 3 > 0)
        for n, x in enumerate(
            case.inputs(
                number,
                [f if f not in ("same", "overlapping") else "contiguous" for f in case.formats],
            )
        )
    ]
    wrt = [x for x in (*leaves, *module.parameters()) if x.requires_grad]
    results = function(*(inputs := [x.clone() for x in leaves]))
    used = [*results, *inputs][number % 2 :]
    loss = sum((y * torch.randn(y.shape, dtype=dtype)).sum() for y in used)
    is_twice = number % 2 == 1 and case.seed % 4 == 0
    gradients = torch.autograd.grad(loss, wrt, create_graph=is_twice, materialize_grads=True)
    if is_twice:
        penalty = sum(x.square().sum() for x in gradients) * 0.01 + wrt[0].sum()
        gradients = torch.autograd.grad(penalty, wrt, materialize_grads=True)
    shown = [*inputs, *module.buffers(), *results]
    return [*shown, *gradients, torch.rand(1)], placement(shown)


@torch.enable_grad()
def through_training(case, dtype, backend="tinyconv"):
    torch.compiler.reset()
    ours, theirs = (case.module().to(dtype).train(case.seed % 2 == 0) for _ in range(2))
    for module in (ours, theirs) if case.seed % 5 == 0 else ():
        for frozen in list(module.parameters())[::2]:
            frozen.requires_grad_(False)
    compiled = compile_everything(ours, backend)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number in range(2):
            try:
                want, form = one_step(theirs, theirs, case, dtype, number)
            except (RuntimeError, ValueError):
                return "refused by torch"
            got, own_form = one_step(compiled, ours, case, dtype, number)
            for position, pair in enumerate(zip(got, want, strict=True)):
                assert_values(*pair, f"step {number}, tensor {position}")
                assert pair[1].requires_grad or not pair[0].requires_grad, position
            assert own_form == form, f"step {number}: strides or aliasing"
    return how_much_compiled(case, caught)


def training(case, plain_backend="eager"):
    """A fault is Dynamo's if it also shows with a backend that just runs the graph in torch."""
    try:
        return in_either_dtype(through_training, case)
    except Exception as ours:
        try:
            through_training(case, case.dtype, plain_backend)
        except type(ours):
            return "fails in torch"
        raise


class OffTheKinks:
    """Clips between two integers, where no value lies."""

    def clip(self, x, low, high):
        return self.library.clip(x, low - 0.5, high + 0.25)


class SmoothTorch(OffTheKinks, InTorch):
    library = torch

    def scan(self, step, state, xs, reverse):
        last, ys = super().scan(step, state, xs, reverse)
        return last, ys if len(xs) else xs


class SmoothTinyconv(OffTheKinks, InTinyconv):
    library = tc


class DifferentiableControl(Control):
    """Leaves out what has no gradient: `unique`, and a loop whose state changes its shape."""

    def __call__(self, lib, x, outer):
        return super().__call__(SmoothTorch() if torch.is_tensor(x) else SmoothTinyconv(), x, outer)

    def group(self):
        return self.order()

    def loop(self):
        with self.nested("loop on the outer value, as often as it says:"):
            body = self.block(self.pick([1, 2]))

        def step(lib, x, outer):
            def each(left, state):
                return left - 2, lib.clip(lib.sum(body(lib, x, state), 0), -LARGEST, LARGEST)

            return x + lib.while_loop(lambda left, _: left > 0, each, (outer[0, 0], outer))[1]

        return step


@torch.enable_grad()
def through_control(case, **target):
    """Runs `backward` through a program of branches, loops and masks, and every fourth twice."""
    drawn = DifferentiableControl(case.seed)
    program = tc.compile(drawn.graph(), checked=True, **target)

    def gradients(function, arrays):
        torch.manual_seed(case.seed)
        results = function(*(inputs := [torch.tensor(x, requires_grad=True) for x in arrays]))
        for _ in range(1 + (case.seed % 4 == 0)):
            loss = sum((y * y * torch.randn(y.shape)).sum() for y in (*results, *inputs))
            results = torch.autograd.grad(loss, inputs, create_graph=True)
        return results

    for number, (arrays, _) in enumerate(drawn.calls(2 if target else 4)):
        wanted = gradients(partial(drawn, None), arrays)
        for position, pair in enumerate(zip(gradients(program, arrays), wanted, strict=True)):
            assert_values(*pair, f"{drawn}\ncall {number}, gradient {position}")
    return "compiled"


EMULATED = {"target": "cuda", "arch": "sm_80", "emulate": True}
GRADIENT_ROUTES = {
    "grad layer": through_a_layer,
    "grad module": unless_random(lambda case: in_either_dtype(through_grad, case)),
    "training": training,
    "cuda grad layer": lambda case: through_a_layer(case, **EMULATED),
    "cuda grad module": unless_random(lambda case: through_grad(case, torch.float64, **EMULATED)),
}
CONTROL_GRADIENT_ROUTES = {
    "grad control": through_control,
    "cuda grad control": lambda case: through_control(case, **EMULATED),
}
