"""Random torch modules with the lines of training scripts: draws, checkpoints, hooks and lookups.

They are trained as the plain ones are, and also under autocast.
"""

import warnings

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fuzzing.control_modules import ControlWriter
from tests.fuzzing.gradients import one_step, training
from tests.fuzzing.modules import GLOBALS, Writer
from tests.fuzzing.routes import how_much_compiled
from tests.helpers import compile_everything
from tinyconv.dynamo.splitting import leave_to_torch


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -0.5 * dy


GLOBALS.update(checkpoint=checkpoint, Reversed=Reversed)


class ScriptWriter(Writer):
    run = ControlWriter.run

    def methods(self):
        return super().methods() + [name for name in vars(ScriptWriter) if "give_" in name] * 2

    def give_draw(self, x, tensor):
        per_sample = f"({x}.shape[0],{' 1,' * (tensor.ndim - 1)})"
        in_place = self.pick(False, False, True)
        return self.pick(
            f"{x} * {x}.new_empty({per_sample}).bernoulli_(0.7).div_(0.7)",
            f"{x} * (0.6 + torch.rand({per_sample}, dtype={x}.dtype)).floor_()",
            f"{x} + torch.randn_like({x}).mul_(0.3)",
            f"torch.rand_like({x}).sub_({x})",
            f"F.{self.pick('dropout', 'alpha_dropout')}({x}, 0.3, True, {in_place})",
            f"F.{self.pick('dropout2d', 'feature_alpha_dropout')}({x}, 0.3, True, {in_place})",
            f"F.scaled_dot_product_attention({x}, {x}.sin(), {x}, dropout_p=0.2)",
        )

    def give_checkpoint(self, x, tensor):
        first = self.pick(self.give_convolution, self.give_weighted)("y", tensor)
        norm = getattr(nn, f"BatchNorm{tensor.ndim - 2}d")(tensor.shape[1], 0.1)
        body = self.pick(
            f"F.dropout({first}, 0.3).tanh()",
            f"{first}, {self.give_draw('(y + 0.5)', tensor)}",
            f"{self.layer(norm, training=True)}(y).tanh()",
            f"Reversed.apply({first}).sin()",
        )
        return f"checkpoint(lambda y: [{body}], {x}, use_reentrant=False)[0]"

    def give_cut(self, x, tensor):
        new = f"x{len(self.values)}"
        hook = f"{new}.requires_grad and {new}.register_hook(torch.neg)"
        return self.pick(f"Reversed.apply({x})", f"{x}.sin(); {hook}")

    def give_lookup(self, x, tensor):
        dim = self.axis(tensor)
        indices = f"torch.randint({x}.shape[{dim}], (3,))"
        table = self.layer(nn.Embedding(5, tensor.shape[-1], self.pick(None, 1)))
        return self.pick(
            f"{x}.index_select({dim}, {indices})",
            f"{x}[{':, ' * dim}{indices}]",
            f"{x} + {table}(torch.randint(5, {x}.shape[:-1]))",
        )


@torch.no_grad()
def draw_script(seed):
    torch.manual_seed(seed)
    writer = ScriptWriter(seed)
    for _ in range(writer.rng.randint(4, 10)):
        writer.add_line()
    return writer.finish()


def through_script(case):
    """Dynamo loses a custom function's second gradient, and its own checkpoint draws anew."""
    return training(case, lambda graph, _: leave_to_torch(graph))


@torch.enable_grad()
def through_autocast(case):
    """Rounding carries some values across a kink, so each tensor is judged as a whole."""
    torch.compiler.reset()
    ours, theirs = (case.module().float().train(case.seed % 2 == 0) for _ in range(2))
    autocast = torch.autocast("cpu", torch.float16)
    try:
        want, form = one_step(autocast(theirs), theirs, case, torch.float32, 0)
    except (RuntimeError, ValueError):
        return "refused by torch"
    with warnings.catch_warnings(record=True, action="always") as caught:
        got, own_form = one_step(autocast(compile_everything(ours)), ours, case, torch.float32, 0)
    for position, (x, y) in enumerate(zip(got, want, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), f"tensor {position}: {x.dtype}"
        error = (x.double() - y).norm() / y.double().norm().clamp(min=1)
        assert error <= 0.1, f"tensor {position}: error {error:.1e}"
    assert torch.equal(got[-1], want[-1]), "the next random number"
    assert own_form == form, "strides or aliasing"
    return how_much_compiled(case, caught)


SCRIPT_ROUTES = {
    "training script": lambda case: through_script(draw_script(case.seed)),
    "training autocast": lambda case: through_autocast(draw_script(case.seed)),
}
