"""Random modules that mix dtypes, against eager torch.

Floats stay small multiples of a quarter, so that no rounding can change a comparison.
"""

import random
from contextlib import suppress

import onnx
import torch
from torch import nn
from torch.nn import functional

import tinyconv as tc
from tests.fuzzing.sizes import CUDA, as_tuple
from tests.helpers import compile_everything, export_onnx, saved_and_loaded

WHOLE = ["bool", "uint8", "int8", "int16", "int32", "int64"]
FULL, HALVES = ["float32", "float64"], ["float16", "bfloat16"]
ARITHMETIC = [
    *(f"{{x}} {operator} {{y}}" for operator in ["+", "-", "&", "|", "^"]),
    *("{x} * {k}", "{k} - {x}", "{x} + 0.25", "-{x}", "~{x}", "{x}.abs()", "{x}.sign()"),
    *("{x} // {k}", "{x} % {k}", "{x}.fmod({k})", "{x}.div({k}, rounding_mode='trunc')"),
    *("({x} + 0) << {k}", "({x} + 0) >> {k}", "({x} + 0) >> ({y} + 0)"),  # no booleans
    "{x}.sign().prod({dim}, True)",
    *("{x}.relu()", "{x}.clamp(1, 90)", "torch.maximum({x}, {y})", "torch.minimum({x}, {y})"),
    *(f"{{x}}.{name}()" for name in ("round", "floor", "ceil", "trunc")),
    *(f"{{x}}.{name}({{dim}}, True)" for name in ("sum", "amax", "amin")),
    *("torch.where({y} > 2, {x}, {y})", "{x}.masked_fill({y} < 1, 3)"),
    *("{x}.cumsum({dim})", "{x}.topk(2, {dim})[0]", "{x}.topk(1, {dim}, False)[0]"),
    "F.max_pool2d({x}, 3, 1, 1)",
    "F.conv2d(({x} > 3).float(), weight[:, : {x}.shape[1]], padding=1)",
    "F.conv2d({x}.float().clamp(-99, 99), weight[:, : {x}.shape[1], :1, :1])",
]
EXACT = [  # in half precision too
    *(
        f"{{x}} {test} {other}"
        for test in ["<", "<=", "==", "!=", ">", ">="]
        for other in ("{y}", "2")
    ),
    *(f"{{x}}.to(torch.{dtype})" for dtype in WHOLE + FULL + HALVES),
    *(f"{{x}}.{name}({{dim}}, True)" for name in ("argmax", "argmin", "any", "all")),
    *(f"torch.logical_{name}({{x}}, {{y}})" for name in ("and", "or", "xor")),
    *("{x}.logical_not()", "{x}.max({dim}, True)[1]", "torch.where({x} > 0, 5, -2)"),
    *("torch.cat([{x}, {x}], 1)", "{x}.transpose(1, 2).contiguous()", "{x}.flip(2)"),
    *("F.pad({x}, (2, 1), value=1)", "{x}.permute(0, 2, 3, 1).contiguous()", "{x}[..., ::2]"),
    *("{x}.repeat_interleave(2, 3)", "torch.arange({x}.shape[3]) % 3 == {x}"),
    *(
        "{x}.gather({dim}, -({y} > 2).long() % {x}.shape[{dim}])",
        "{x}.gather({dim}, {y}.argmax({dim}, True))",
    ),
    *("{x}[:, {y}[0, :, 0, 0].long() % 2 - 1]", "weight[:, 0, 0, 0][{x}.long() % 5]"),
    "{x}.index_select({dim}, {y}[0, 0, :, 0].long() % {x}.shape[{dim}])",
]


class Mixed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.shape = rng.choice([1, 2]), rng.choice([2, 3, 16, 21]), *rng.sample(range(2, 40), 2)
        self.dtypes = rng.choices(WHOLE + FULL + HALVES, k=2)
        self.register_buffer("weight", torch.randint(-2, 3, (rng.choice([5, 32]), 200, 3, 3)) * 1.0)
        self.lines, values = [], dict(zip(("x0", "x1"), self.inputs(), strict=True))
        for _ in range(rng.randint(2, 8)):
            self.add_line(values)
        names = list(values)[2:]
        self.results = sorted({names[-1], *rng.choices(names, k=2)})

    def add_line(self, values):
        while True:
            x, y = (self.rng.choice([*values, *[*values][-1:] * 2]) for _ in range(2))
            is_half = any(values[n].is_floating_point() and values[n].itemsize < 4 for n in (x, y))
            line = self.rng.choice(EXACT if is_half else ARITHMETIC + EXACT).format(
                x=x, y=y, k=self.rng.choice([2, 3, 7]), dim=self.rng.randrange(4)
            )
            with suppress(RuntimeError, TypeError, IndexError):
                result = self.evaluate(line, values)
                is_small = not result.is_floating_point() or result.abs().max() < 2**15
                if is_small and result.numel() < 10**5:
                    values[f"x{len(values)}"] = result
                    return self.lines.append(line)

    def evaluate(self, line, values):
        return eval(line, {"torch": torch, "F": functional, "weight": self.weight, **values})

    def inputs(self, shape=None):
        def draw(dtype):
            cells = torch.randint(-130, 260, shape or self.shape) // self.rng.choice([1, 40])
            cells = cells / 4 if dtype in FULL + HALVES else cells > 2 if dtype == "bool" else cells
            return cells.to(getattr(torch, dtype))

        return tuple(map(draw, self.dtypes))

    def forward(self, x0, x1):
        values = {"x0": x0, "x1": x1}
        for line in self.lines:
            values[f"x{len(values)}"] = self.evaluate(line, values)
        return tuple(values[name] for name in self.results)

    def __repr__(self):
        return f"{self.dtypes} of {self.shape}: {self.lines}, returning {self.results}"


def check(module, run, inputs):
    for got, want in zip(as_tuple(run(*inputs)), module(*inputs), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, msg=lambda m: f"{module}\n{m}")


def with_dtypes(case, **options):
    module = Mixed(case.seed)
    rng, inputs = module.rng, module.inputs()
    is_dynamic = rng.random() < 0.4
    shapes = [(*module.shape[:3], "w")] * 2 if is_dynamic else None
    options = options or {"arch": rng.choice([None, None, "x86-64-v3", "x86-64-v2"])}
    options |= {"layout": rng.choice(["auto", "NCHW", "NHWC"]), "threads": 2}
    program = tc.compile(tc.from_torch(module, *inputs, shapes=shapes), checked=True, **options)
    if case.seed % 4 == 3:
        program = saved_and_loaded(program)
    check(module, program, inputs)
    assert tc.compare(program, *inputs, blame=False).ok, module
    with suppress(tc.InputError):
        check(module, program, module.inputs((*module.shape[:3], rng.randint(2, 70))))
    if not is_dynamic:
        return "compiled"
    try:
        stream = program.stream("w")
    except tc.UnsupportedError:
        return "compiled"
    pieces = [as_tuple(stream.push(*x)) for x in zip(*(x.split(5, 3) for x in inputs), strict=True)]
    parts = zip(program.outputs, *pieces, as_tuple(stream.flush()), strict=True)
    joined = [torch.cat(own, ["w" in str(n) for n in p.shape].index(True)) for p, *own in parts]
    check(module, lambda *_: tuple(joined), inputs)
    return "streamed"


def dtypes_onnx(case):
    module = Mixed(case.seed)
    inputs = module.inputs()
    try:
        model = export_onnx(module, inputs, input_names=["x0", "x1"], opset_version=18)
        onnx.checker.check_model(model, full_check=True)
        graph = tc.from_onnx(model)
    except tc.UnsupportedError:
        return "refused"
    except (torch.onnx.OnnxExporterError, onnx.shape_inference.InferenceError, RuntimeError):
        return "refused by torch"
    inputs = [inputs[int(port.name[1])] for port in graph.inputs]
    assert tc.compare(tc.compile(graph), *inputs, blame=False).ok, module
    return "compiled"


def dtypes_dynamo(case):
    module = Mixed(case.seed)
    steps = (f"    x{number} = {line}\n" for number, line in enumerate(module.lines, 2))
    names = {"torch": torch, "F": functional, "weight": module.weight}
    exec(f"def run(x0, x1):\n{''.join(steps)}    return {', '.join(module.results)},", names)
    torch.compiler.reset()
    run = compile_everything(names["run"])
    for _ in range(2):
        check(module, run, module.inputs())
    return "compiled"


DTYPE_ROUTES = {
    "dtypes": with_dtypes,
    "dtypes onnx": dtypes_onnx,
    "dtypes dynamo": dtypes_dynamo,
    "dtypes cuda": lambda case: with_dtypes(case, **CUDA),
}
