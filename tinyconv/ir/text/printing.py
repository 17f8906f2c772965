"""Both IRs as text, which `graphs` and `modules` read back. The loop IR reads like Python."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence

from tinyconv.ir.expr import lane_of
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Network, Node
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
    When,
    walk,
)
from tinyconv.ir.ops import Compute, Constant, InsertSlices, Op
from tinyconv.ir.sizes import Constraint, Symbol
from tinyconv.ir.text.expressions import Speller
from tinyconv.ir.text.lines import comment, indented, joined
from tinyconv.ir.text.values import (
    declarations,
    format_attributes,
    format_fields,
    format_reference,
    format_type,
    format_value,
    listed,
)
from tinyconv.ir.text.values import format_name as format_name
from tinyconv.ir.types import Layout

ASSIGNMENTS = {None: "=", "add": "+=", "max": "max="}


def _speller(symbols: set[Symbol]) -> Speller:
    return Speller(frozenset(symbol.name for symbol in symbols))


def _formula(formula: Formula, speller: Speller) -> Iterator[str]:
    speller = speller.inside(*formula.axes, *formula.over)
    yield from speller.lets(formula.value)
    text = f"[{listed(map(speller.declared, formula.axes))}] {ASSIGNMENTS[formula.combine]} "
    text += speller.cases(formula.value)
    ranges = listed(f"{speller.declared(axis)} < {axis.extent}" for axis in formula.over)
    text += f" for {ranges}" * bool(ranges)
    yield text + (f" then {speller.expr(formula.finish)}" if formula.finish else "")


def _details(node: Node, speller: Speller) -> Iterator[str]:
    if isinstance(op := node.op, Compute):
        yield from _formula(op.definition, speller)
    for piece, name in (
        zip(op.pieces, node.inputs, strict=True) if isinstance(op, InsertSlices) else ()
    ):
        at, axes = (
            map(speller.inside(*piece.axes).index, piece.at),
            map(speller.declared, piece.axes),
        )
        yield f"[{listed(at)}] = {format_reference(name)}[{listed(axes)}]"
    if node.tiling:
        yield format_value(node.tiling)


def _node(node: Node, speller: Speller) -> Iterator[str]:
    op, operands = node.op, list(map(format_reference, node.inputs))
    if isinstance(op, Compute):
        operands = [f"{b.name}={name}" for b, name in zip(op.operands, operands, strict=True)]
    text = f"{op.label}({listed([*operands, *format_attributes(op)])})"
    text += f" by {format_value(node.algorithm)}" * bool(node.algorithm)
    if node.kernel:
        text += " kernel" if node.kernel == node.name else f" in {format_reference(node.kernel)}"
    yield f"{format_reference(node.name)}: {node.type} = {text}{' band' * node.banded}"
    yield from indented(_details(node, speller))


def implied_layers(name: str, op: Op, before: tuple[str, ...]) -> tuple[str, ...]:
    """A node that is named after the layer of the one before it is in the same.

    Otherwise it starts a layer: its own, or for a constant such as "stem.weight" that of "stem".
    """
    if before and f"{name}.".startswith(f"{before[0]}."):
        return before
    return (name.rpartition(".")[0] * isinstance(op, Constant) or name,)


def format_network(
    network: Network, assumptions: Sequence[tuple[int, str]] = (), effects: Iterable[str] = ()
) -> str:
    symbols, layers = set[Symbol](), tuple[str, ...]()
    lines = list(declarations((network, *assumptions), symbols)) if network.is_dynamic else []
    lines += [f"assert {Constraint(slack)}, {format_value(why)}" for slack, why in assumptions]
    for node in network.nodes:
        if node.layers != implied_layers(node.name, node.op, layers):
            lines.append(f"layer {listed(map(format_reference, node.layers))}")
        lines += _node(node, _speller(symbols))
        layers = node.layers
    for output in network.outputs:
        name, plain = output.name, output.layout == Layout.plain(len(output.layout.order))
        name = name if name.isidentifier() and name.isascii() else json.dumps(name)
        lines.append(
            f"output {name} = {format_reference(output.value)}"
            + f" as {output.layout}" * (not plain)
        )
    return joined([*lines, *effects])


def _block(head: str, body: Body, speller: Speller) -> Iterator[str]:
    yield head
    yield from indented(_statements(body, speller) if body else ["pass"])


def _branch(branch: If, speller: Speller, keyword: str = "if") -> Iterator[str]:
    yield from _block(f"{keyword} {speller.guard(branch.guard)}:", branch.then, speller.inside())
    match branch.otherwise:
        case (If() as other,):
            yield from _branch(other, speller, "elif")
        case (_, *_):
            yield from _block("else:", branch.otherwise, speller.inside())


def _store(store: Store, speller: Speller) -> Iterator[str]:
    has_lanes = store.target.width > 1 and all(var.name != "lane" for var in speller.variables)
    own = speller.inside(lane_of(store.target.width)) if has_lanes else speller
    yield from own.lets(*store.guard, *store.target.indices, store.value)
    test = f"if {own.guard(store.guard)}: " * bool(store.guard)
    yield f"{test}{own.access(store.target)} {ASSIGNMENTS[store.combine]} {own.cases(store.value)}"
    speller.names = own.names


def _statements(body: Body, speller: Speller) -> Iterator[str]:
    for statement in body:
        match statement:
            case For(var, inner, kind, reduction):
                steps = f"{'range' if kind == 'serial' else kind}({var.extent})"
                head = f"for {speller.declared(var)} in {steps}{' reducing' * reduction}:"
                yield from _block(head, inner, speller.inside(var))
            case If(guard):
                yield from speller.lets(*guard)
                yield from _branch(statement, speller)
            case When(flag, inner):
                yield from _block(f"when {speller.access(flag)}:", inner, speller.inside())
            case Store():
                yield from _store(statement, speller)
            case Allocate(buffer, fill, offset):
                options = {"fill": fill and float(fill), "skew": buffer.skew, "offset": offset}
                given = [f"{key}={value}" for key, value in options.items() if value is not None]
                given += ["swizzled=True"] * buffer.swizzled
                yield f"{buffer.name} = {buffer.scope}({listed([format_type(buffer), *given])})"
            case Prefetch(buffer, offset, to_write):
                yield from speller.lets(offset)
                yield f"prefetch({buffer.name}, {speller.index(offset)}{', to_write' * to_write})"
            case Let(symbol, definition):
                yield f"{symbol} = {speller.index(definition)}"
            case Barrier():
                yield "barrier()"
            case Await(pending):
                yield f"await_copies({pending})"


def format_kernel(kernel: Kernel, known: set[Symbol] | None = None) -> str:
    symbols, lines = set(known or ()), list[str]()
    if kernel.sizes:
        own = (s.symbol for s in walk(kernel.body) if isinstance(s, Let))
        lines += declarations(kernel, symbols, *kernel.sizes, *own)
    speller = _speller(symbols)
    options = listed(format_fields(kernel, "name", "parameters", "body", "plans", "forks_if"))
    lines += [f"with {options}"] * bool(options)
    lines += [f"forks if {speller.guard(kernel.forks_if)}"] * bool(kernel.forks_if)
    lines += [*map(format_value, kernel.plans), *_statements(kernel.body, speller)]
    signature = listed(f"{buffer.name}: {format_type(buffer)}" for buffer in kernel.parameters)
    return joined([f"def {kernel.name}({signature}):", *indented(lines or ["pass"])])


def _main(module: Module) -> Iterator[str]:
    is_planned = module.weight_bytes or module.value_bytes

    def place(slot: Slot) -> str:
        space = f"queue{slot.queue}" if slot.space == "queue" else slot.space
        return f"{space}[{slot.position}]" if is_planned or slot.space == "argument" else space

    yield from [f"given {listed(module.shape_constraints.sizes)}"] * bool(
        module.shape_constraints.sizes
    )
    yield from (f"assert {Constraint(slack)}" for slack in module.shape_constraints.constraints)
    if is_planned:
        yield f"with weight_bytes={module.weight_bytes}, value_bytes={module.value_bytes}"
    for name, slot in module.slots.items():
        yield f"{format_reference(name)}: {format_type(slot.buffer)} = {place(slot)}"
    for call in module.calls:
        names, cut = list(map(format_reference, call.arguments)), -call.result_count
        layers = f" for {listed(map(format_reference, call.layers))}" * bool(call.layers)
        yield f"{listed(names[cut:])} = {call.kernel}({listed(names[:cut])}){layers}"


def format_sections(ir: Network | Module) -> dict[str, str]:
    """The parts of a dump by name: the graph, or each kernel under its layers and then `main`."""
    if isinstance(ir, Network):
        return {"graph": format_network(ir)}
    sections, symbols = {}, set[Symbol]()
    if ir.shape_constraints.sizes:
        shared = (ir.shape_constraints, ir.value_bytes, *ir.slots.values())
        sections["sizes"] = joined(declarations(shared, symbols, *ir.shape_constraints.sizes))
    for kernel in ir.kernels:
        uses = dict.fromkeys(call.layers for call in ir.calls_of(kernel))
        heading = [
            comment(f"for {listed(map(format_reference, layers))}") for layers in uses if layers
        ]
        sections[kernel.name] = "\n".join([*heading, format_kernel(kernel, symbols)])
    return sections | {"main": joined(["def main():", *indented(_main(ir))])}


def format_ir(ir: Network | Module) -> str:
    return "\n\n".join(format_sections(ir).values())


# The classes cannot import what prints them.
Network.__str__ = Module.__str__ = format_ir  # type: ignore[method-assign,assignment]
Kernel.__str__ = format_kernel  # type: ignore[method-assign,assignment]
