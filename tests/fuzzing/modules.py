"""Random torch modules, written out as source so that a failure can be read and run again.

They have branches, views, writes in place, memory formats, state and several outputs. Each line is
tried on real tensors as it is drawn, and dropped if torch refuses it. Every op is continuous, so
that a rounding error stays one. `control_modules` adds masks, branches and loops.
"""

import copy
import linecache
import random
import re
from dataclasses import dataclass, field

import torch
from torch import nn
from torch._higher_order_ops import map as map_
from torch._higher_order_ops import scan
from torch.nn import functional

FORMATS = ["contiguous", "contiguous", "channels_last", "channels_last", "sliced", "transposed"]
LARGEST_VALUE = 50
HEAD = "def forward(self, x0, x1):"
GLOBALS = {"torch": torch, "F": functional, "scan": scan, "each": map_}


def make_inputs(shape, dtype, formats, generator):
    """Two arguments. The second may be a part of the first, or the very same tensor."""

    def one(form):
        if form == "contiguous":
            return torch.randn(shape, dtype=dtype, generator=generator)
        n, c, h, w = shape
        stored = {"sliced": (n, c + 1, h, 2 * w), "transposed": (n, c, w, h)}.get(form, shape)
        x = torch.randn(stored, dtype=dtype, generator=generator)
        if form == "channels_last":
            return x.contiguous(memory_format=torch.channels_last)
        return x[:, 1:, :, ::2] if form == "sliced" else x.mT if form == "transposed" else x

    if formats[1] == "overlapping":
        whole = torch.randn(*shape[:3], shape[3] + 2, dtype=dtype, generator=generator)
        return [whole[..., :-2], whole[..., 2:]]
    first = one(formats[0])
    return [first, first if formats[1] == "same" else one(formats[1])]


@dataclass
class Case:
    seed: int
    shape: tuple
    dtype: torch.dtype
    formats: tuple
    lines: list = field(default_factory=list)
    layers: nn.Module = field(default_factory=nn.Module)
    traits: set = field(default_factory=set)  # what it does that an importer may refuse

    @property
    def source(self):
        return "\n    ".join([HEAD, *self.lines]) + "\n"

    def module(self):
        """A new instance of a new class, with copies of the weights."""
        name, names = f"<module {self.seed}>", dict(GLOBALS)
        linecache.cache[name] = len(self.source), None, self.source.splitlines(True), name
        exec(compile(self.source, name, "exec"), names)
        module = copy.deepcopy(self.layers)
        module.__class__ = type("Fuzzed", (nn.Module,), {"forward": names["forward"]})
        return module

    def inputs(self, number=0, formats=None):
        generator = torch.Generator().manual_seed(self.seed * 16 + number)
        return make_inputs(self.shape, self.dtype, formats or self.formats, generator)

    def __str__(self):
        head = f"seed {self.seed}: {self.shape}, {self.dtype}, {self.formats}"
        return f"{head}\n{self.source}{self.layers}"


class Writer:
    """Each `give_` method gives an expression of the value `x`, and each `do_` a statement."""

    MOST_ELEMENTS = 6000

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.case = self.new_case(seed)
        self.case.layers.eval()
        self.is_plain = self.rng.random() < 0.65  # so that both importers take it
        self.values = dict(zip(["x0", "x1"], self.case.inputs(), strict=True))

    def new_case(self, seed):
        rng = self.rng
        shape = (self.pick(1, 2), self.pick(1, 2, 3, 4, 8), rng.randint(3, 9), rng.randint(3, 9))
        formats = rng.choice(FORMATS), rng.choice([*FORMATS, "overlapping", "same"])
        return Case(seed, shape, self.pick(*[torch.float32] * 5, torch.float64), formats)

    def methods(self):
        return [name for name in vars(Writer) if name.startswith(("give_", "do_"))]

    def pick(self, *options):
        return self.rng.choice(options)

    def any_value(self, like=None):
        fitting = [n for n, v in self.values.items() if like is None or v.shape == like.shape]
        return self.pick(*fitting, *fitting[-2:] * 2)

    def axis(self, tensor):
        return self.rng.randrange(tensor.ndim)

    def layer(self, layer, training=False):
        for name, tensor in layer.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim == 1:
                tensor.uniform_(0.5, 1.5) if "var" in name else tensor.normal_(0.3, 0.5)
        name = f"layer{len(self.case.layers._modules)}"
        self.case.layers.add_module(name, layer.to(self.case.dtype).train(training))
        if self.rng.random() < 0.2 and all(p.ndim != 5 for p in layer.parameters()):
            layer.to(memory_format=torch.channels_last)
        return f"self.{name}"

    def weight(self, shape, is_buffer=False):
        name, layers = f"weight{len(self.case.layers.state_dict())}", self.case.layers
        tensor = torch.randn(shape, dtype=self.case.dtype)
        if is_buffer:
            layers.register_buffer(name, tensor)
        else:
            layers.register_parameter(name, nn.Parameter(tensor))
        return f"self.{name}"

    def key(self, tensor):
        options = [":", ":", ":", "1:", ":-1", "::2", "1::3", "0", "-1", "1:2"]
        parts = [self.pick(*options) for _ in range(self.rng.randint(1, tensor.ndim))]
        return ", ".join(self.pick(parts, ["...", *parts]))

    def give_convolution(self, x, tensor):
        rank, channels = tensor.ndim - 2, tensor.shape[1]
        groups, kernel = self.pick(1, 1, channels), self.pick(1, 2, 3, 3)
        outputs = channels if groups > 1 else self.pick(channels, 3, 8)
        sizes = channels, outputs, kernel, self.pick(1, 1, 2), kernel // 2
        if self.rng.random() < 0.25:
            kind = getattr(nn, f"ConvTranspose{rank}d")
            return f"{self.layer(kind(*sizes, groups=groups))}({x})"
        mode = self.pick("zeros", "zeros", "reflect", "replicate", "circular")
        conv = getattr(nn, f"Conv{rank}d")(*sizes, groups=groups, padding_mode=mode)
        return f"{self.layer(conv)}({x})"

    give_another_convolution = give_convolution

    def give_layer(self, x, tensor):
        rank, channels = tensor.ndim - 2, tensor.shape[1]
        make = self.pick(
            lambda: getattr(nn, f"BatchNorm{rank}d")(channels),
            lambda: getattr(nn, f"InstanceNorm{rank}d")(channels, 0.1, affine=True),
            lambda: nn.GroupNorm(self.pick(1, channels), channels, 0.1),
            lambda: nn.LayerNorm(tensor.shape[-1], 0.1),
            lambda: nn.Linear(tensor.shape[-1], self.pick(3, tensor.shape[-1])),
            lambda: nn.PReLU(channels),
            lambda: getattr(nn, f"{self.pick('Max', 'Avg')}Pool{rank}d")(self.pick(2, 3), 2, 1),
            lambda: getattr(nn, f"AdaptiveAvgPool{rank}d")(1),
            lambda: getattr(nn, f"{self.pick('Reflection', 'Replication', 'Zero')}Pad{rank}d")(1),
            lambda: nn.Upsample(None, self.pick(2, 1.5, 2.1), self.pick("nearest", "bilinear")),
            lambda: nn.Dropout(inplace=self.pick(False, True)),
            lambda: self.pick(nn.ReLU, nn.SiLU, nn.Hardswish, nn.ELU, nn.ReLU6)(inplace=True),
        )
        return f"{self.layer(make())}({x})"

    def give_arithmetic(self, x, tensor):
        other, dim = self.any_value(tensor), self.axis(tensor)
        return self.pick(
            f"{x} {self.pick('+', '-', '*')} {other}",
            f"{x} {self.pick('* 1', '+ 0', '/ 1.0', '** 1', '* -0.5')}",
            f"{x}.{self.pick('relu', 'tanh', 'sigmoid', 'abs', 'neg', 'sin')}()",
            self.pick(f"{x}.abs().log1p()", f"({x}.tanh() * 0.9).log1p()"),
            f"F.celu({x}.tanh(), {self.pick(0.5, -0.5)})",
            f"torch.where({x} > 0, {x}, {x} * 0.1)",
            f"torch.maximum({x}, {other})",
            f"torch.{self.pick('cat', 'stack')}([{x}, {other}], {dim})",
            f"{x}.{self.pick('mean', 'amax')}({dim}, keepdim={self.pick(True, False)})",
            f"{x}.softmax({dim})",
            f"{x} @ {other}.transpose(-1, -2) * 0.2",
            f"torch.{self.pick('zeros', 'ones')}_like({x})",
            f"{x}.new_zeros({tuple(tensor.shape)})",
            f"{x} + torch.arange({tensor.shape[-1]}) / 4",
        )

    def give_weighted(self, x, tensor):
        weight = self.weight(tensor.shape[-1:], self.pick(False, True))
        return self.pick(f"{x} * {weight}", f"{x} + {weight}.cumsum(0)", f"{weight}[None]")

    def give_view(self, x, tensor):
        dim, other = self.axis(tensor), self.axis(tensor)
        order = self.rng.sample(range(tensor.ndim), tensor.ndim)
        return self.pick(
            f"{x}[{self.key(tensor)}]",
            f"{x}[{self.key(tensor)}]",
            f"{x}.transpose({dim}, {other})",
            f"{x}.permute({order})",
            f"{x}.movedim({dim}, {other})",
            f"{x}.{self.pick('chunk', 'split')}(2, {dim})[{self.pick(0, -1)}]",
            f"{x}.unbind({dim})[0]",
            f"{x}.narrow({dim}, 0, 1).expand_as({x})",
            f"{x}.unsqueeze({dim})",
            f"{x}.detach()",
            f"{x}.unfold({dim}, 2, 2)",
            f"{x}.diagonal({self.pick(-1, 0, 1)}, -2, -1)",
        )

    def give_view_or_copy(self, x, tensor):
        """Which of the two depends on the strides."""
        sizes = self.rng.sample(tensor.shape, tensor.ndim)
        return self.pick(
            f"{x}.reshape({sizes})",
            f"{x}.flatten({self.axis(tensor)})",
            f"{x}.view({sizes})",
            f"{x}.contiguous()",
            f"{x}.contiguous(memory_format=torch.channels_last)",
            f"{x}.to(memory_format=torch.channels_last)",
            f"{x}.to({self.case.dtype})",
        )

    def give_copy(self, x, tensor):
        dim = self.axis(tensor)
        picks = [self.rng.randrange(tensor.shape[dim]) for _ in range(3)]
        return self.pick(
            f"{x}.clone()",
            f"{x}.flip({dim})",
            f"{x}.roll({self.pick(-1, 2)}, {dim})",
            f"{x}.repeat({[self.pick(1, 1, 2) for _ in tensor.shape]})",
            f"{x}[{':, ' * dim}{picks}]",
            f"F.pad({x}, (1, {self.pick(-1, 0, 2)}))",
        )

    def do_write(self, x, tensor):
        key = self.key(tensor)
        return self.pick(
            f"{x}.{self.pick('relu_', 'sigmoid_', 'tanh_', 'neg_', 'zero_')}()",
            f"{x}.{self.pick('add_', 'mul_', 'sub_', 'copy_')}({self.any_value(tensor)}.tanh())",
            f"{x}.clamp_(-0.5, 0.5)",
            f"{x} += 1",
            f"{x}[{key}] = 0.5",
            f"{x}[{key}] *= -2",
            f"{x}[{key}] = {self.any_value(tensor)}[{key}].sin()",
            f"{x}[{key}].sigmoid_()",
            f"{x}[..., [0]] = 1.5",
        )

    do_another_write = do_write

    def unusual(self, x, tensor):
        """A statement that an importer may refuse, and its trait."""
        dim, new, rank = self.axis(tensor), f"x{len(self.values)}", tensor.ndim - 2

        def norm(kind):
            layer = getattr(nn, f"{kind}Norm{rank}d")(tensor.shape[1], 0.1, 0.1, True, True)
            return f"{new} = {self.layer(layer, training=True)}({x})"

        def carried():
            state = self.weight(tensor.shape, is_buffer=True)
            return f"{new} = {x} + {state}; {state}.copy_({x} * 0.5)"

        return self.pick(
            lambda: (f"{new} = {x}.sort({dim})[0]", "foreign"),
            lambda: (f"{new} = {x}.cumsum({dim})", "foreign"),
            lambda: (f"{x}.cumsum_({dim})", "foreign"),
            lambda: (f"{new} = torch.empty_like({x}); torch.tanh({x}, out={new})", "foreign"),
            lambda: (f"{new} = {x}.as_strided((2, 2), (1, 2))", "strided"),
            lambda: (f"{new} = {x} * 2; {new}.unsqueeze_(0)", "foreign"),
            lambda: (f"{new} = {x} + torch.rand_like({x})", "random"),
            lambda: (f"{new} = F.dropout({x}, inplace={self.pick(False, True)})", "random"),
            lambda: (f"{new} = {x} * F.dropout({self.weight(tensor.shape[-1:])})", "random"),
            lambda: (norm(self.pick("Batch", "Instance")), "state"),
            lambda: (carried(), "state"),
            lambda: ("torch._dynamo.graph_break()", "break"),
            lambda: ("torch._dynamo.graph_break()", "break"),
        )()

    def add_line(self):
        x, trait = self.any_value(), None
        method = self.pick(*self.methods())
        layers = copy.deepcopy(self.case.layers)
        try:
            if not self.is_plain and self.rng.random() < 0.25:
                line, trait = self.unusual(x, self.values[x])
            else:
                line = getattr(self, method)(x, self.values[x])
                line = f"x{len(self.values)} = {line}" if method.startswith("give_") else line
            self.values = self.run([*self.case.lines, line])
        except (
            RuntimeError,
            ValueError,
            IndexError,
            AttributeError,
            NotImplementedError,
            TypeError,
        ):
            self.case.layers = layers
            return
        self.case.lines.append(line)
        self.case.traits |= {trait} - {None}
        if re.search("unfold|diagonal|expand_as", line):
            self.case.traits.add("overlap")  # no importer follows a write through such a view

    def run(self, lines):
        """From the start, since a line that is dropped may have written to something."""
        values = dict(zip(["x0", "x1"], self.case.inputs(), strict=True))
        names = GLOBALS | {"self": copy.deepcopy(self.case.layers)}
        exec("\n".join(lines), names, values)
        return self.checked(values)

    def checked(self, values):
        for tensor in values.values():
            if not (tensor.ndim and 0 < tensor.numel() <= self.MOST_ELEMENTS and tensor.ndim < 6):
                raise ValueError("too large or too small")
            if not tensor.abs().max() < LARGEST_VALUE:
                raise ValueError("badly scaled")
        return values

    def finish(self):
        names = [list(self.values)[-1], *(self.any_value() for _ in range(self.pick(0, 1, 2, 3)))]
        self.case.lines.append(f"return {', '.join(names)},")
        return self.case


@torch.no_grad()
def draw(seed):
    torch.manual_seed(seed)
    writer = Writer(seed)
    for _ in range(writer.rng.randint(4, 14)):
        writer.add_line()
    return writer.finish()
