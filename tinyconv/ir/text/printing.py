"""Both IRs as text. The loop IR reads like Python."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

from tinyconv.ir.binding import symbols_in
from tinyconv.ir.dtypes import FORMATS
from tinyconv.ir.expr import (
    OPERATORS,
    Apply,
    Buffer,
    Cast,
    Const,
    Dot,
    Expr,
    Gather,
    Load,
    ReduceLanes,
    Select,
    Shuffle,
    broadcast,
    substitute,
)
from tinyconv.ir.formula import Axes, Formula
from tinyconv.ir.graph import Network, Node
from tinyconv.ir.index import Guard, Var
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    Let,
    Module,
    Prefetch,
    Slot,
    Store,
    walk,
)
from tinyconv.ir.ops import Assemble, Compute
from tinyconv.ir.sizes import Claim
from tinyconv.ir.types import Layout

INDENT = "    "
ASSIGNMENTS = {None: "=", "add": "+=", "max": "max="}


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def format_name(name: str) -> str:
    """A user's name, quoted if it could be taken for anything else, or would steer a terminal."""
    if re.fullmatch(r"[\w./-]+", name):
        return name
    return json.dumps(name, ensure_ascii=not name.isprintable())


def _value(name: str) -> str:
    return "%" + format_name(name)


def _guard(guard: Guard) -> str:
    return " and ".join(map(str, guard))


def format_expr(expr: Expr, precedence: int = 0) -> str:
    """`precedence` is that of the surrounding operator."""
    match expr:
        case Const(value):
            return str(value) if type(value) is int else f"{value:.9g}"
        case Load(buffer, _, width) | Gather(buffer, _, _, width):
            at = _listed([format_expr(i) if isinstance(i, Expr) else i for i in expr.indices])
            return f"{buffer.name}[{at}{f' :+{width}' if width > 1 else ''}]"
        case Apply(function, (left, right)) if function in OPERATORS:
            symbol, own = OPERATORS[function]
            text = f"{format_expr(left, own)} {symbol} {format_expr(right, own + 1)}"
            return f"({text})" if own < precedence else text
        case Apply(function, arguments):
            return f"{function}({_listed([format_expr(a) for a in arguments])})"
        case Select(guard, then, otherwise):
            text = f"{format_expr(then, 1)} if {_guard(guard)} else {format_expr(otherwise)}"
            return f"({text})" if precedence else text
        case Cast(source, dtype):
            return f"{dtype}({format_expr(source) if isinstance(source, Expr) else source})"
        case Shuffle((source,), picks) if expr == broadcast(source, len(picks) // source.lanes):
            return f"splat{len(picks) // source.lanes}({format_expr(source)})"
        case Dot(instruction, x, weight):
            return f"{instruction.name}({format_expr(x)}, {format_expr(weight)})"
        case Shuffle(sources, picks):
            return f"shuffle({_listed([format_expr(s) for s in sources])}, {list(picks)})"
        case ReduceLanes(combine, source):
            return f"{combine}_lanes({format_expr(source)})"
    raise TypeError(expr)


def _ranges(axes: Axes) -> str:
    return _listed([f"{axis}<{axis.extent}" for axis in axes])


def _formula(formula: Formula) -> str:
    if taken := {symbol.name for symbol in symbols_in(formula)}:  # an axis h of the size h is ih
        new = {
            a: Var("i" * (a.name in taken) + a.name, a.extent) for a in formula.axes + formula.over
        }
        axes, over = (tuple(map(new.__getitem__, side)) for side in (formula.axes, formula.over))
        formula = Formula(axes, substitute(formula.value, new), over, formula.combine)
    text = f"[{_listed(formula.axes)}] {ASSIGNMENTS[formula.combine]} {format_expr(formula.value)}"
    return f"{text}  for {_ranges(formula.over)}" if formula.over else text


def _node(node: Node) -> Iterator[str]:
    op, operands, details = node.op, [_value(name) for name in node.inputs], []
    if isinstance(op, Compute):
        operands = [f"{b.name}={name}" for b, name in zip(op.operands, operands, strict=True)]
        details = [_formula(op.definition)]
    elif isinstance(op, Assemble):
        pieces = zip(op.pieces, operands, strict=True)
        details = [f"[{_listed(p.at)}] = {name}[{_listed(p.axes)}]" for p, name in pieces]
    elif op.attributes:
        operands.append(op.attributes)
    fused = f"  # in {_value(node.kernel)}" if node.kernel and node.kernel != node.name else ""
    fused += ", a band" * node.banded
    yield f"{_value(node.name)}: {node.type} = {op.label}({_listed(operands)}){fused}"
    yield from (INDENT + str(detail) for detail in [*details, node.tiling] if detail)


def format_network(network: Network) -> str:
    lines = [line for node in network.nodes for line in _node(node)]
    for output in network.outputs:
        plain = output.layout == Layout.plain(len(output.layout.order))
        layout = "" if plain else f" as {output.layout}"
        lines.append(f"output {format_name(output.name)} = {_value(output.value)}{layout}")
    return "\n".join(lines)


def _typed(buffer: Buffer) -> str:
    text = f"{FORMATS[buffer.dtype].short}[{_listed(buffer.shape)}]"
    return f"{text} as {buffer.storage}" if buffer.storage else text + " aligned" * buffer.aligned


def _statements(body: Body) -> Iterator[str]:
    def block(head: str, body: Body) -> Iterator[str]:
        yield head
        yield from (INDENT + line for line in (_statements(body) if body else ["pass"]))

    for statement in body:
        match statement:
            case For(var, inner, kind, reduction):
                steps = f"{'range' if kind == 'serial' else kind}({var.extent})"
                yield from block(f"for {var} in {steps}:{'  # reduction' * reduction}", inner)
            case If(guard, then, otherwise):
                yield from block(f"if {_guard(guard)}:", then)
                if len(otherwise) == 1 and isinstance(otherwise[0], If):
                    first, *rest = _statements(otherwise)
                    yield from ["el" + first, *rest]
                elif otherwise:
                    yield from block("else:", otherwise)
            case Store(target, value, combine, guard):
                test = f"if {_guard(guard)}: " if guard else ""
                yield f"{test}{format_expr(target)} {ASSIGNMENTS[combine]} {format_expr(value)}"
            case Allocate(buffer, fill, offset):
                options = {"fill": fill, "skew": buffer.skew, "offset": offset}
                given = [f"{key}={value}" for key, value in options.items() if value is not None]
                given += ["swizzled"] * buffer.swizzled
                yield f"{buffer.name} = {buffer.scope}({_listed([_typed(buffer), *given])})"
            case Prefetch(buffer, offset, to_write):
                yield f"prefetch({buffer.name}.flat[{offset}]{', to_write' * to_write})"
            case Let(symbol, definition):
                yield f"{symbol} = {definition}"
            case Barrier():
                yield "barrier()"
            case Await(pending):
                yield f"await_copies(pending={pending})"


def _short_names(body: Body, taken: frozenset[str], names: dict[str, str]) -> None:
    """Loop `sum.kh` prints as `kh` unless an enclosing loop already does."""
    for statement in body:
        if isinstance(statement, For):
            full = statement.var.name
            short = full.rpartition(".")[2]
            if short in taken or names.get(full, short) != short:
                short = full.replace(".", "_")
            names[full] = short
            _short_names(statement.body, taken | {short}, names)
        elif isinstance(statement, If):
            _short_names(statement.then + statement.otherwise, taken, names)


def format_kernel(kernel: Kernel) -> str:
    buffers = [*kernel.parameters, *(s.buffer for s in walk(kernel.body) if type(s) is Allocate)]
    names: dict[str, str] = {}
    _short_names(
        kernel.body, frozenset([*(b.name for b in buffers), *(s.name for s in kernel.sizes)]), names
    )
    lines = [f"# {plan.reduction}: {plan.tiling}" for plan in kernel.plans if plan.tiling]
    own = (s for s in symbols_in(kernel.body) if s not in kernel.sizes) if kernel.sizes else ()
    lines += [f"{symbol} = {symbol.definition}" for symbol in own if symbol.definition is not None]
    body = "\n".join(INDENT + line for line in [*lines, *_statements(kernel.body)])
    body = re.sub(r"\w+\.\w+", lambda match: names.get(match[0], match[0]), body)
    signature = _listed([f"{buffer.name}: {_typed(buffer)}" for buffer in kernel.parameters])
    return f"def {kernel.name}({signature}):\n{body}"


def _main(module: Module) -> str:
    def space(slot: Slot) -> str:
        return f"queue{slot.queue}" if slot.space == "queue" else slot.space

    lines = [
        f"{_value(name)}: {_typed(slot.buffer)} = {space(slot)}[{slot.position}]"
        for name, slot in module.slots.items()
    ]
    defined = (
        symbol for symbol in symbols_in(tuple(module.measures)) if symbol.definition is not None
    )
    lines[:0] = [f"{symbol} = {symbol.definition}" for symbol in defined]
    lines[:0] = [f"assert {Claim(margin)}" for margin in module.contract.margins]
    for call in module.calls:
        arguments = _listed([_value(name) for name in call.arguments])
        lines.append(f"{call.kernel}({arguments})  # {_listed([_value(n) for n in call.layers])}")
    return "\n".join(["def main():", *(INDENT + line for line in lines)])


def format_sections(ir: Network | Module) -> dict[str, str]:
    """The parts of a dump by name: the graph, or each kernel under its layers and then `main`."""
    if isinstance(ir, Network):
        return {"graph": format_network(ir)}
    sections = {}
    for kernel in ir.kernels:
        uses = dict.fromkeys(call.layers for call in ir.calls_of(kernel))
        heading = [f"# for {_listed([_value(layer) for layer in layers])}" for layers in uses]
        sections[kernel.name] = "\n".join([*heading, format_kernel(kernel)])
    return sections | {"main": _main(ir)}


def format_ir(ir: Network | Module) -> str:
    return "\n\n".join(format_sections(ir).values())
