"""Random torch modules with masks, numbers from the data, branches and loops among their lines.

Later lines are drawn for the shapes of earlier values. So a value whose size depends on the data
is reduced, written back or returned within its own line.
"""

import torch

import tinyconv as tc
from tests.fuzzing.modules import Writer
from tests.fuzzing.routes import assert_values, through_torch_compile


class ControlWriter(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.is_plain = True
        self.case.traits.add("foreign")  # torch.compile may hand it back

    def methods(self):
        plain = [name for name in super().methods() if name.startswith("give_")]
        return plain + [name for name in vars(ControlWriter) if name.startswith("give_")] * 2

    def threshold(self):
        """Keeps all elements, many, a few or none. No computed value is likely to equal one."""
        return self.pick(-99, 0.137, 0.137, 1.137, 2.137, 99)

    def rows(self, x, tensor):
        """Picks some slices of x, and puts that axis first."""
        moved = f"{x}.movedim({self.axis(tensor)}, 0)"
        first = f"{moved}[{', '.join([':'] + ['0'] * (tensor.ndim - 1))}]"
        return f"{moved}[{first} > {self.threshold()}]"

    def picked(self, x, tensor):
        """Gives an expression whose first size depends on the data."""
        mask = f"{x} > {self.threshold()}"
        rows, count = self.rows(x, tensor), f"({mask}).sum().item()"
        return self.pick(
            f"{x}[{mask}]",
            f"{x}.masked_select({mask}).cumsum(0) / 99",
            f"({mask}).nonzero().to({x}.dtype)",
            f"{x}.flatten()[{self.pick('', '1')}:{count} - {self.pick(0, 3)}]",
            f"{x}.flatten().topk(min({count}, {min(3, tensor.numel())}))[0]",
            f"{x}.flatten().repeat_interleave(({mask}).flatten() * 2)",
            f"torch.arange({count}) * {x}.mean().item() / 99",
            f"{rows}.softmax(-1)",
            f"{rows}[{self.pick('1:', ':2', '::2', '-2:')}].tanh()",
            f"torch.cat([{rows}, {rows} * 2])",
        )

    def step(self, y, tensor, depth=0):
        """Gives an expression of y with its shape, which may hold further regions."""
        if depth < 1 and self.rng.random() < 0.3:
            return self.branch(y, tensor, depth + 1)
        linear = torch.nn.Linear(tensor.shape[-1], tensor.shape[-1])
        return self.pick(
            lambda: f"{self.layer(linear)}({y}).tanh()",
            lambda: f"{y}.sin() * {self.weight(tensor.shape[-1:])}",
            lambda: f"{y} * 0.5 + {y}[{y} > {self.threshold()}].sum().tanh()",
            lambda: f"{y}.roll(1, -1).cos()",
        )()

    def branch(self, x, tensor, depth):
        mask = f"{x} > {self.threshold()}"
        test = self.pick(f"({mask}).any()", f"{x}.mean() > 0.0137", f"{x}[{mask}].shape[0] > 2")
        sides = ", ".join(f"lambda y: {self.step('y', tensor, depth)}" for _ in range(2))
        return f"torch.cond({test}, {sides}, ({x}.contiguous(),))"

    def give_reduced(self, x, tensor):
        return f"{x} + ({self.picked(x, tensor)}).sum().mul(0.01).tanh()"

    def give_written_back(self, x, tensor):
        mask = f"{x} > {self.threshold()}"
        return self.pick(
            f"{x}.index_put(({mask},), {x}[{mask}].sin())",
            f"{x}.masked_scatter({mask}, {x}[{mask}].flip(0))",
        )

    def give_branch(self, x, tensor):
        return self.branch(x, tensor, 0)

    def give_python_branch(self, x, tensor):
        if sum(" else " in line for line in self.case.lines) > 1:
            raise ValueError("each of these doubles the traces")
        test = f"{x}[{x} > {self.threshold()}].numel() {self.pick('> 3', '== 0', '% 2', '')}"
        return f"{self.step(x, tensor, 1)} if {test} else {x}.cos()"

    def give_while_loop(self, x, tensor):
        test = f"lambda i, y: i < ({x} > {self.threshold()}).sum().clamp(max=3)"
        body = f"lambda i, y: (i + 1, {self.step('y', tensor)})"
        first = f"{x}.clone(memory_format=torch.contiguous_format)"
        return f"torch.while_loop({test}, {body}, (torch.tensor(0), {first}))[1]"

    def give_scan(self, x, tensor):
        rows = f"{x}.contiguous()"
        if self.rng.random() < 0.3:
            return f"each(lambda y: {self.step('y', tensor)}, {rows})"
        step = f"lambda y, row: (({self.step('y', tensor)}) + row * 0.1, y * 2)"
        first = f"{x}.new_zeros({tuple(tensor.shape[1:])})"
        return f"scan({step}, {first}, {rows}, reverse={self.pick(False, True)})[{self.pick(0, 1)}]"

    def run(self, lines):
        """Runs the lines as a function, so that their lambdas see its values."""
        self.case.lines, kept = [*lines, "return locals()"], self.case.lines
        try:
            with torch.compiler.set_stance("force_eager"):
                values = self.case.module()(*self.case.inputs())
        finally:
            self.case.lines = kept
        values.pop("self")
        return self.checked(dict(sorted(values.items(), key=lambda item: int(item[0][1:]))))

    def finish(self):
        x = self.any_value()
        self.case.lines.append(f"return {list(self.values)[-1]}, {self.picked(x, self.values[x])}")
        return self.case


@torch.no_grad()
def draw_control(seed):
    torch.manual_seed(seed)
    writer = ControlWriter(seed)
    for _ in range(writer.rng.randint(2, 5)):
        writer.add_line()
    return writer.finish()


def through_from_torch(seed):
    case, formats = draw_control(seed), ["contiguous"] * 2
    module = case.module()
    try:
        with torch.compiler.set_stance("force_eager"):
            calls = {n: module(*case.inputs(n, formats)) for n in range(1, 4)}
    except RuntimeError:  # This is a view that these strides do not allow.
        return "refused by torch"
    try:
        graph = tc.from_torch(module, *case.inputs(0, formats))
    except tc.Error as error:
        if str(error).startswith("torch cannot"):
            return "refused by torch"
        assert "and writes to an argument" in str(error), error
        return "refused"
    program = tc.compile(graph, threads=1 + seed % 2, checked=True)
    for number, wanted in calls.items():
        results = program(*case.inputs(number, formats))
        for position, pair in enumerate(zip(results, wanted, strict=True)):
            assert_values(*pair, f"result {position}")
    return "compiled"


def through_dynamo(seed):
    """On some seeds Dynamo keeps sizes and numbers from the data within its graphs."""
    keeps = {
        "capture_scalar_outputs": seed % 2 == 0,
        "capture_dynamic_output_shape_ops": seed % 2 == 0,
    }
    with torch._dynamo.config.patch(keeps):
        return through_torch_compile(draw_control(seed))


CONTROL_MODULE_ROUTES = {
    "control module": lambda case: through_from_torch(case.seed),
    "control dynamo": lambda case: through_dynamo(case.seed),
}
