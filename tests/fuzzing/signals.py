"""Random convolutional networks that take many sizes, and that mostly can stream."""

import math
import re

import torch
from torch import nn

from tests.fuzzing.modules import Case, Writer

LONGEST = {1: 90, 2: 22, 3: 8}  # an example's axis, by the number of spatial ones


class SignalWriter(Writer):
    MOST_ELEMENTS = 60_000

    def new_case(self, seed):
        rank = self.pick(1, 1, 2, 2, 2, 3)
        sizes = (self.rng.randint(4, LONGEST[rank]) for _ in range(rank))
        shape = self.pick(1, 1, 2), self.pick(1, 3, 8, 16, 20), *sizes
        return Case(seed, shape, self.pick(*[torch.float32] * 7, torch.float64), ["contiguous"] * 2)

    def methods(self):
        own = [name for name in vars(SignalWriter) if name.startswith("give_")]
        own.remove("give_recurrent")  # It is slow to import, so only every fifth seed draws it.
        recurrent = ["give_recurrent"] * 3 if self.case.seed % 5 == 0 else []
        return [*own, *["give_convolution"] * 4, "give_join", *recurrent]

    def each_axis(self, tensor, *options):
        first = self.pick(*options)
        return tuple(self.pick(first, first, self.pick(*options)) for _ in tensor.shape[2:])

    def channels(self, tensor):
        """Output channels and groups."""
        own = tensor.shape[1]
        groups = self.pick(1, 1, 1, own, math.gcd(own, 2))
        return groups * (self.pick(1, 1, 2) if groups > 2 else self.pick(1, 4, 12, 16, 40)), groups

    def give_convolution(self, x, tensor):
        kernel, stride = (
            self.each_axis(tensor, 1, 2, 3, 3, 5, 7),
            self.each_axis(tensor, 1, 1, 2, 3),
        )
        dilation, (outputs, groups) = self.each_axis(tensor, 1, 1, 1, 2, 4), self.channels(tensor)
        spans = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
        if self.rng.random() < 0.3:  # causal
            x, spans = f"F.pad({x}, {[n for s in spans[::-1] for n in (s, 0)]})", [0] * len(spans)
        padding = tuple(self.pick(s // 2, s // 2, 0, s + 1) for s in spans)
        mode = self.pick(*["zeros"] * 6, "reflect", "replicate")
        kind, sizes = (
            getattr(nn, f"Conv{len(kernel)}d"),
            (kernel, stride, padding, dilation, groups),
        )
        return f"{self.layer(kind(tensor.shape[1], outputs, *sizes, padding_mode=mode))}({x})"

    def give_block(self, x, tensor):
        kind, own = getattr(nn, f"Conv{tensor.ndim - 2}d"), tensor.shape[1]
        wide, kernel = self.pick(16, 48, 72), self.pick(3, 3, 5)
        middle = kind(wide, wide, kernel, padding="same", groups=self.pick(1, wide, wide))
        layers = kind(own, wide, 1), nn.ReLU6(), middle, nn.ELU(), kind(wide, own, 1)
        return f"{x} + {self.layer(nn.Sequential(*layers))}({x})"

    def give_transposed(self, x, tensor):
        kernel, stride = self.each_axis(tensor, 1, 2, 3, 4, 8), self.each_axis(tensor, 1, 2, 2, 4)
        padding, extra = self.each_axis(tensor, 0, 0, 1, 2), self.each_axis(tensor, 0, 0, 1)
        outputs, groups = self.channels(tensor)
        sizes = tensor.shape[1], outputs, kernel, stride, padding, extra, groups
        layer = getattr(nn, f"ConvTranspose{len(kernel)}d")(*sizes, dilation=self.pick(1, 1, 2))
        return f"{self.layer(layer)}({x}){self.pick('', '', f'[..., :-{stride[-1]}]')}"

    def give_resized(self, x, tensor):
        rank, kind = tensor.ndim - 2, self.pick("Max", "Avg")
        smooth = self.pick(*[["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1])
        window = self.pick(2, 3, 3), self.pick(1, 2, 2), self.pick(0, 1)
        make = self.pick(
            lambda: getattr(nn, f"{kind}Pool{rank}d")(*window, ceil_mode=self.pick(False, True)),
            lambda: getattr(nn, f"AvgPool{rank}d")(*window, count_include_pad=False),
            lambda: nn.Upsample(None, self.pick(2, 3, 1.5, 0.5), self.pick("nearest", smooth)),
            lambda: self.pick(nn.PixelShuffle, nn.PixelUnshuffle)(2 if rank == 2 else 0.5),
        )
        return f"{self.layer(make())}({x})"

    def give_edges(self, x, tensor):
        pads = [self.pick(0, 0, 1, 3, -1) for _ in range(2 * tensor.ndim - 4)]
        dim = self.rng.randrange(2, tensor.ndim)
        return self.pick(
            f"F.pad({x}, {pads}, value={self.pick(0.0, 0.5)})",
            f"F.pad({x}, {pads}, {self.pick('reflect', 'replicate')!r})",
            f"F.pad({x}, (0, -{x}.shape[-1] % 4))",
            f"{x}[{':, ' * dim}{self.pick('1:', ':-2', '2:-1', '::2', '1::3')}]",
            f"{x}.repeat_interleave(2, {dim})",
        )

    def give_join(self, x, tensor):
        other = self.any_value(tensor)
        return self.pick(
            f"{x} {self.pick('+', '-')} {other}.tanh()",
            f"{x} * {other}.sigmoid()",
            f"torch.cat([{x}, {other}], 1)",
            f"{x}[..., 1:] - {x}[..., :-1]",
        )

    def give_framewise(self, x, tensor):
        own, last = tensor.shape[1], f"{x}.movedim(1, -1)"
        return self.pick(
            lambda: f"{self.layer(nn.LayerNorm(own, 0.1))}({last}).movedim(-1, 1)",
            lambda: f"{self.layer(nn.Linear(own, self.pick(5, 24)))}({last}).movedim(-1, 1)",
            lambda: f"{self.layer(getattr(nn, f'BatchNorm{tensor.ndim - 2}d')(own))}({x})",
            lambda: f"{x}.softmax(1)",
            lambda: f"F.glu({x}, 1)",
            lambda: f"{x}.transpose(2, -1)",
            lambda: f"{x} + (torch.arange({x}.shape[-1]) / 8).sin()",
        )()

    def give_recurrent(self, x, tensor):
        if tensor.ndim > 3 or self.rng.random() < 0.2:
            return f"{x}.tanh().cumsum({self.rng.randrange(1, tensor.ndim)}).sin()"
        kind, hidden = self.pick(nn.LSTM, nn.GRU, nn.RNN), self.pick(3, 8, 20)
        layer = self.layer(kind(tensor.shape[1], hidden, batch_first=True))
        return f"{layer}({x}.transpose(1, 2))[0].transpose(1, 2)"

    def finish(self):
        """Every layer counts, so a size that torch refuses is refused."""
        unused = [
            n for n in list(self.values)[2:] if len(re.findall(rf"\b{n}\b", self.case.source)) < 2
        ]
        self.case.lines.append(f"return {', '.join([*unused, self.any_value()])},")
        return self.case

    def unusual(self, x, tensor):
        """It needs a whole axis."""
        dims, flat = tuple(range(2, tensor.ndim)), f"{x}.flatten(2)"
        value = self.pick(
            lambda: f"{x} * {x}.mean({dims}, keepdim=True).sigmoid()",
            lambda: f"{self.layer(nn.GroupNorm(1, tensor.shape[1], 0.1))}({x})",
            lambda: f"{x}.softmax(-1)",
            lambda: f"{x}.flip(-1)",
            lambda: f"F.pad({x}, {[1] * 2 * len(dims)}, 'circular')",
            lambda: f"F.interpolate({x}, size=x0.shape[2:])",
            lambda: f"F.adaptive_avg_pool{len(dims)}d({x}, 3)",
            lambda: f"F.scaled_dot_product_attention(*[{flat}.mT] * 3).mT.reshape({x}.shape)",
        )()
        return f"x{len(self.values)} = {value}", "whole"


@torch.no_grad()
def draw_signal(seed):
    torch.manual_seed(seed)
    writer = SignalWriter(seed)
    for _ in range(writer.rng.randint(2, 9)):
        writer.add_line()
    return writer.finish()
