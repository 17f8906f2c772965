"""Prints both IRs as text, which `graphs` and `modules` read back. The loop IR reads like Python.

Most functions here yield lines, which their callers indent. A `Speller` writes the expressions in
them, and knows which names hold at its place in the text. docs/text.md describes the format.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Sequence

from tinyconv.ir.expr import lane_of
from tinyconv.ir.formula import Formula
from tinyconv.ir.graph import Guarded, Network, Node, Output
from tinyconv.ir.loops import (
    Allocate,
    Await,
    Barrier,
    Body,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Read,
    Store,
    When,
    While,
    own_symbols,
)
from tinyconv.ir.module import (
    Branch,
    Call,
    Check,
    Copy,
    Module,
    ReadSize,
    Repeat,
    SetSizes,
    Slot,
    StepList,
)
from tinyconv.ir.ops import Compute, Constant, InsertSlices, Op
from tinyconv.ir.sizes import Constraint, Size, Symbol
from tinyconv.ir.text.expressions import Speller
from tinyconv.ir.text.lines import comment, indented, joined
from tinyconv.ir.text.values import (
    declarations,
    format_attributes,
    format_fields,
    format_message,
    format_reference,
    format_type,
    format_value,
    listed,
    regions_by_field,
)
from tinyconv.ir.types import Layout

ASSIGNMENTS = {None: "=", "add": "+=", "mul": "*=", "max": "max="}


def format_ir(ir: Network | Module) -> str:
    """Returns the whole text of a graph or of a module."""
    return "\n\n".join(format_sections(ir).values())


def format_sections(ir: Network | Module) -> dict[str, str]:
    """Returns the parts of a dump by name: the graph, or any sizes, each kernel and `main`."""
    if isinstance(ir, Network):
        return {"graph": format_network(ir)}
    sections = {}
    symbols: set[Symbol] = set()
    if ir.shape_constraints.sizes or not ir.is_straight:
        used_by_main = (ir.shape_constraints, ir.value_bytes, *ir.slots.values(), ir.steps)
        sizes = *ir.shape_constraints.sizes, *ir.late_sizes
        if text := joined(declarations(used_by_main, symbols, *sizes)):
            sections["sizes"] = text
    for kernel in ir.kernels:
        uses = dict.fromkeys(call.layers for call in ir.calls_of(kernel) if call.layers)
        heading = [comment(f"for {_references(layers)}") for layers in uses]
        sections[kernel.name] = "\n".join([*heading, format_kernel(kernel, symbols)])
    sections["main"] = joined(["def main():", *indented(_main_lines(ir))])
    return sections


def _speller(symbols: set[Symbol]) -> Speller:
    return Speller(frozenset(symbol.name for symbol in symbols))


def _references(names: Iterable[str]) -> str:
    return listed(map(format_reference, names))


# The graph IR.


def format_network(
    network: Network, assumptions: Sequence[tuple[int, str]] = (), effects: Iterable[str] = ()
) -> str:
    """Returns the text of a graph: its dynamic sizes, its nodes and its outputs.

    A user's `Graph` has more. Each of its `assumptions` is a size that may not be negative, with
    the reason, and its `effects` are finished lines for the end.
    """
    symbols: set[Symbol] = set()
    lines = list(declarations((network, *assumptions), symbols)) if network.is_dynamic else []
    lines += _graph_lines(network, tuple(assumptions), symbols)
    return joined([*lines, *map(_output_line, network.outputs), *effects])


def _graph_lines(network: Network, constraints: Guarded, symbols: set[Symbol]) -> Iterator[str]:
    """Yields the constraints and the nodes of a graph or of a region."""
    for slack, why in constraints:
        yield f"assert {Constraint(slack)}, {format_message(why)}"
    layers: tuple[str, ...] = ()
    for node in network.nodes:
        if node.layers != implied_layers(node.name, node.op, layers):
            yield f"layer {_references(node.layers)}"
        yield _node_line(node)
        yield from indented(_node_details(node, _speller(symbols)))
        for field, region in regions_by_field(node.op).items() if node.regions else ():
            outputs = _references(output.value for output in region.network.outputs)
            lines = [*_graph_lines(region.network, region.constraints, symbols), f"yield {outputs}"]
            yield from indented([f"{field}:", *indented(map(str.rstrip, lines))])
        layers = node.layers


def implied_layers(name: str, op: Op, before: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the layers of a node that has no `layer` line, given those of the node `before` it.

    A node that is named after that one's layer is in the same. Any other starts a layer: its own,
    or for a constant such as "stem.weight" that of "stem".
    """
    if before and f"{name}.".startswith(f"{before[0]}."):
        return before
    owner = name.rpartition(".")[0]
    return (owner,) if owner and isinstance(op, Constant) else (name,)


def _node_line(node: Node) -> str:
    """Writes `%name: TYPE = op(...)`, followed by what the passes have decided about the node."""
    op, operands = node.op, list(map(format_reference, node.inputs))
    if isinstance(op, Compute):
        operands = [f"{b.name}={name}" for b, name in zip(op.operands, operands, strict=True)]
    arguments = listed([*operands, *format_attributes(op)])
    text = f"{format_reference(node.name)}: {node.type} = {op.label}({arguments})"
    if node.algorithm:
        text += f" by {format_value(node.algorithm)}"
    if node.kernel:
        text += " kernel" if node.kernel == node.name else f" in {format_reference(node.kernel)}"
    if node.is_fused_tile:
        text += " fused_tile"
    return text


def _node_details(node: Node, speller: Speller) -> Iterator[str]:
    """Yields the lines under a node: its formula or its slices, and then its tiling."""
    if isinstance(node.op, Compute):
        yield from _formula_lines(node.op.definition, speller)
    if isinstance(node.op, InsertSlices):
        for piece, name in zip(node.op.pieces, node.inputs, strict=True):
            at = listed(map(speller.inside(*piece.axes).index, piece.at))
            axes = listed(map(speller.declared, piece.axes))
            yield f"[{at}] = {format_reference(name)}[{axes}]"
    if node.tiling:
        yield format_value(node.tiling)


def _formula_lines(formula: Formula, speller: Speller) -> Iterator[str]:
    """Yields a line such as `[n, o] += x[n, c] for c < 8`, after the `let`s that it needs."""
    speller = speller.inside(*formula.axes, *formula.over)
    yield from speller.lets(formula.value)
    axes = listed(map(speller.declared, formula.axes))
    text = f"[{axes}] {ASSIGNMENTS[formula.combine]} {speller.cases(formula.value)}"
    if formula.over:
        text += " for " + listed(f"{speller.declared(a)} < {a.extent}" for a in formula.over)
    if formula.finish:
        text += f" then {speller.expr(formula.finish)}"
    yield text


def _output_line(output: Output) -> str:
    is_bare = output.name.isidentifier() and output.name.isascii()
    name = output.name if is_bare else json.dumps(output.name)
    text = f"output {name} = {format_reference(output.value)}"
    if output.layout != Layout.plain(len(output.layout.order)):
        text += f" as {output.layout}"
    return text


# The loop IR.


def format_kernel(kernel: Kernel, known: set[Symbol] | None = None) -> str:
    """Returns the text of a kernel. It declares the dynamic sizes that are not already `known`."""
    symbols = set(known or ())
    lines: list[str] = []
    if used := (*kernel.sizes, *own_symbols(kernel.body)):
        lines += declarations(kernel, symbols, *used)
    speller = _speller(symbols)
    options = listed(format_fields(kernel, "name", "parameters", "body", "plans", "forks_if"))
    if options:
        lines.append(f"with {options}")
    if kernel.forks_if:
        lines.append(f"forks if {speller.guard(kernel.forks_if)}")
    lines += [*map(format_value, kernel.plans), *_body_lines(kernel.body, speller)]
    signature = listed(f"{buffer.name}: {format_type(buffer)}" for buffer in kernel.parameters)
    return joined([f"def {kernel.name}({signature}):", *indented(lines or ["pass"])])


def _body_lines(body: Body, speller: Speller) -> Iterator[str]:
    for statement in body:
        match statement:
            case For(var, inner, kind, reduction):
                steps = f"{'range' if kind == 'serial' else kind}({var.extent})"
                if reduction:
                    steps += " reducing"
                head = f"for {speller.declared(var)} in {steps}:"
                yield from _block_lines(head, inner, speller.inside(var))
            case If(guard):
                yield from speller.lets(*guard)
                yield from _branch_lines(statement, speller)
            case When(condition, inner, often):
                yield from speller.lets(condition)
                head = f"when {speller.expr(condition)}{' often' if often else ''}:"
                yield from _block_lines(head, inner, speller.inside())
            case While(condition, inner, typical):
                yield from speller.lets(condition)
                steps = "" if typical is None else f" about {typical} times"
                head = f"while {speller.expr(condition)}{steps}:"
                yield from _block_lines(head, inner, speller.inside())
            case Read(symbol, value, checked):
                yield from speller.lets(value)
                yield f"{symbol} = {'checked_read' if checked else 'read'}({speller.expr(value)})"
            case Store():
                yield from _store_lines(statement, speller)
            case Allocate():
                yield _allocation_line(statement)
            case Prefetch(buffer, offset, to_write):
                yield from speller.lets(offset)
                intent = ", to_write" if to_write else ""
                yield f"prefetch({buffer.name}, {speller.index(offset)}{intent})"
            case Let(symbol, definition):
                yield f"{symbol} = {speller.index(definition)}"
            case Barrier():
                yield "barrier()"
            case Await(pending):
                yield f"await_copies({pending})"


def _block_lines(head: str, body: Body, speller: Speller) -> Iterator[str]:
    yield head
    yield from indented(_body_lines(body, speller) if body else ["pass"])


def _branch_lines(branch: If, speller: Speller, keyword: str = "if") -> Iterator[str]:
    """Yields an `if` with its `else`, which is an `elif` if it holds only another branch."""
    head = f"{keyword} {speller.guard(branch.guard)}:"
    yield from _block_lines(head, branch.then, speller.inside())
    if len(branch.otherwise) == 1 and isinstance(branch.otherwise[0], If):
        yield from _branch_lines(branch.otherwise[0], speller, "elif")
    elif branch.otherwise:
        yield from _block_lines("else:", branch.otherwise, speller.inside())


def _store_lines(store: Store, speller: Speller) -> Iterator[str]:
    """Yields a store, after the `let`s that it needs. A vector's conditions may test `lane`."""
    has_lanes = store.target.width > 1 and all(var.name != "lane" for var in speller.variables)
    inner = speller.inside(lane_of(store.target.width)) if has_lanes else speller
    yield from inner.lets(*store.guard, *store.target.indices, store.value)
    test = f"if {inner.guard(store.guard)}: " if store.guard else ""
    assignment = ASSIGNMENTS[store.combine]
    yield f"{test}{inner.access(store.target)} {assignment} {inner.cases(store.value)}"
    speller.names = inner.names  # Its `let`s hold for the rest of the block.


def _allocation_line(allocation: Allocate) -> str:
    buffer, fill = allocation.buffer, allocation.fill
    arguments = [format_type(buffer)]
    if fill is not None:
        arguments.append(f"fill={float(fill) if fill else fill}")
    if buffer.padded_axis is not None:
        arguments.append(f"padded_axis={buffer.padded_axis}")
    if allocation.offset is not None:
        arguments.append(f"offset={allocation.offset}")
    if buffer.swizzled:
        arguments.append("swizzled=True")
    return f"{buffer.name} = {buffer.scope}({listed(arguments)})"


def _main_lines(module: Module) -> Iterator[str]:
    """Yields the body of `main`: the shape constraints, where each value is kept, and the steps."""
    if module.shape_constraints.sizes:
        yield f"given {listed(module.shape_constraints.sizes)}"
    for slack in module.shape_constraints.constraints:
        yield f"assert {Constraint(slack)}"
    is_planned = module.weight_bytes or module.value_bytes
    if is_planned:
        yield f"with weight_bytes={module.weight_bytes}, value_bytes={module.value_bytes}"
    for name, slot in module.slots.items():
        place = _place(slot, bool(is_planned))
        yield f"{format_reference(name)}: {format_type(slot.buffer)} = {place}"
    yield from _step_lines(module.steps)


def _place(slot: Slot, is_planned: bool) -> str:
    if slot.space == "heap":
        return f"heap[{slot.block}]"
    place = f"queue{slot.queue}" if slot.space == "queue" else slot.space
    if is_planned or slot.space == "argument":
        place += f"[{slot.position}]"
    return place if slot.block is None else f"{place} in heap[{slot.block}]"


def _step_lines(steps: StepList) -> Iterator[str]:
    def block(head: str, body: StepList) -> list[str]:
        return [f"{head}:", *indented(_step_lines(body) if body else ["pass"])]

    def at(name: str, offset: int) -> str:
        return format_reference(name) + (f"[{offset}]" if offset != 0 else "")

    for step in steps:
        match step:
            case Call():
                yield _call_line(step)
            case Copy(target, source, size, to, start):
                yield f"copy {size} bytes from {at(source, start)} to {at(target, to)}"
            case ReadSize(symbol, source, problem):
                message = f", {format_message(problem)}" if problem else ""
                yield f"{symbol} = read({format_reference(source)}){message}"
            case SetSizes(symbols, values):
                yield f"{listed(symbols)} = {listed(values)}"
            case Check(slack, problem):
                yield f"check {_compared(slack, '>=')}, {format_message(problem)}"
            case Branch(test, then, otherwise):
                yield from block(f"if {_compared(test, '>')}", then)
                yield from block("else", otherwise) if otherwise else ()
            case Repeat(test, body):
                yield from block(f"while {_compared(test, '>')}", body)


def _compared(size: int, sign: str) -> str:
    """Compares a size with 0, with its negative terms on the other side: `t > step`."""
    terms = size.terms if isinstance(size, Size) else [((), size)]
    negative = (-factor * math.prod(x.size for x in atoms) for atoms, factor in terms if factor < 0)
    right = sum(negative)
    return f"{size + right} {sign} {right}"


def _call_line(call: Call) -> str:
    operands = call.arguments[: -call.result_count]
    text = f"{_references(call.results)} = {call.kernel}({_references(operands)})"
    return f"{text} for {_references(call.layers)}" if call.layers else text


# These classes cannot import what prints them, since this module imports them.
Network.__str__ = Module.__str__ = format_ir  # type: ignore[method-assign,assignment]
Kernel.__str__ = format_kernel  # type: ignore[method-assign,assignment]
