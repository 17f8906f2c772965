"""Reads the text of a graph, at any stage."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from tinyconv.errors import GraphError
from tinyconv.ir import ops
from tinyconv.ir.bounds import check_node
from tinyconv.ir.dtypes import FLOATS
from tinyconv.ir.formula import Axes, Formula, total
from tinyconv.ir.graph import Network, Node, Output
from tinyconv.ir.index import Var
from tinyconv.ir.ops.base import Absent
from tinyconv.ir.sizes import Symbol
from tinyconv.ir.text.printing import implied_layers
from tinyconv.ir.text.reading import Scope
from tinyconv.ir.text.syntax import PRIMARY, Line, Term, blaming
from tinyconv.ir.tiling import AnyTiling
from tinyconv.ir.types import Layout, Shape, TensorType
from tinyconv.ir.verify import verify_expr, verify_network


def combiner(line: Line) -> Any:
    if line.skip("+=") or line.skip("max", "="):
        return "add" if line.tokens[line.place - 1].text == "+=" else "max"
    line.expect("=")
    return None


def _axes(term: Term, shape: Shape) -> Axes:
    names = [part.text.removesuffix("'") for part in term.parts if part.kind == "name"]
    if not len(set(names)) == len(term.parts) == len(shape) or not all(map(is_word, names)):
        raise term.error(f"expected a name of its own for each of the {len(shape)} axes")
    return tuple(map(Var, names, shape))


def is_word(name: str) -> bool:
    """Only such names reach generated code."""
    return name.isidentifier() and name.isascii()


def _formula(lines: Sequence[Line], shape: Shape, scope: Scope) -> Formula:
    *lets, line = lines
    axes, combine, value = _axes(line.term(), shape), combiner(line), line.term()

    def summed() -> Var:
        name = line.take("name")
        line.expect("<")
        return _axes(name._replace(parts=[name]), (scope.size(line.term(), 1),))[0]

    over = tuple(line.several(summed)) if combine and line.skip("for") else ()
    if len({axis.name for axis in axes + over}) < len(axes + over):
        raise line.first.error("two axes have one name")
    scope = scope.inside(*axes, *over)
    for let in lets:
        with blaming(let.first):
            if not scope.declare(let):
                raise let.unexpected("a let")
    scope.weigh(value)
    formula = Formula(axes, scope.expr(value), over, combine)
    verify_expr(formula.value, frozenset(scope.buffers.values()), frozenset(axes + over))
    if combine and line.skip("then"):
        scope.buffers["total"] = total(formula.value.dtype).buffer
        formula = replace(formula, finish=scope.expr(line.term()))
    line.finish()
    return formula


def _are_alike(first: Node, second: Node) -> bool:
    return (first.type.shape, first.type.dtype) == (second.type.shape, second.type.dtype)


class GraphReader:
    def __init__(self) -> None:
        self.scope, self.nodes, self.outputs = Scope(), dict[str, Node](), dict[str, Output]()
        self.assumptions: list[tuple[int, str]] = []
        self.state: dict[str, str] = {}
        self.writes: dict[str, str] = {}
        self.against_gradients = ""
        self.layers: tuple[str, ...] = ()
        self.is_stated = False  # whether the line before gave the layers

    def read(self, lines: Sequence[Line]) -> Network:
        for line in lines:
            with blaming(line.first):
                self._statement(line)
        network = Network(tuple(self.nodes.values()), tuple(self.outputs.values()))
        for line in (line for line in lines if line.first.kind == "value"):
            kernel = network[line.first.text].kernel
            if kernel and getattr(self.nodes.get(kernel), "kernel", None) != kernel:
                raise line.first.error(f"%{kernel} is no kernel")
        with blaming(lines[-1].first):
            verify_network(network)
        return network

    def _known(self, term: Term) -> Node:
        if term.kind != "value" or term.text not in self.nodes:
            raise term.error(f"{term.text!r} is no value that a line above defines")
        return self.nodes[term.text]

    def _statement(self, line: Line) -> None:
        if line.first.kind == "value":
            return self._node(line)
        if self.scope.declare(line):
            return None
        if line.skip("layer"):
            self.layers, self.is_stated = tuple(line.several(lambda: line.take("value").text)), True
        elif line.skip("assert"):
            (condition,) = self.scope.guard(line.term())
            line.expect(",")
            self.assumptions.append((condition.slack.constant, str(self.scope.value(line.term()))))
        elif line.skip("carry"):
            self._carry(line)
        elif line.skip("write"):
            self._write(line)
        elif line.skip("nondifferentiable"):
            self.against_gradients = str(self.scope.value(line.term()))
        elif line.skip("output"):
            name = line.take("name", "quoted")
            line.expect("=")
            node = self._known(line.take("value"))
            if name.text in self.outputs:
                raise name.error("another output has this name")
            line.skip("as")
            layout = self.scope.layout(line, len(node.type.shape))
            if layout.block:
                raise name.error("a caller's array has no blocks")
            self.outputs[name.text] = Output(name.text, node.name, layout)
        else:
            raise line.unexpected("a %value, a layer, a size or an output")
        return line.finish()

    def _carry(self, line: Line) -> None:
        before = line.take("value")
        self.state[before.text] = ""
        if line.skip("="):
            start, after = self._known(before), self._known(line.take("value"))
            if not isinstance(start.op, ops.Constant | ops.Expand) or not _are_alike(start, after):
                raise before.error("state starts as a constant, and keeps its shape and dtype")
            self.state[before.text] = after.name

    def _write(self, line: Line) -> None:
        target = self._known(line.take("value"))
        line.expect("=")
        output = self.outputs.get(str(self.scope.value(term := line.term())))
        if not (output and isinstance(target.op, ops.Input)):
            raise term.error("expected write %input = 'output', after that output")
        if not _are_alike(target, self.nodes[output.value]) or output.layout != target.type.layout:
            raise term.error("a written input keeps its shape, dtype and layout")
        self.writes[output.name] = target.name

    def _node(self, line: Line) -> None:
        name = line.take("value")
        line.expect(":")
        if name.text in self.nodes or not name.text:
            raise name.error("this name is taken")
        if any(token.text == "input" for token in line.tokens):  # its open sizes need no line
            shape = line.tokens[4 : [token.text for token in line.tokens].index("]")]
            for size in (
                t.text
                for t in shape
                if t.kind in ("name", "quoted")
                and t.text not in ("min", "max", "floor", "float32", "float64")
            ):
                self.scope.sizes.setdefault(size, Symbol(size))
        type_ = self.scope.type(line)
        line.expect("=")
        call = line.term(PRIMARY)
        if call.kind != "call":
            raise call.error("expected an op and its operands, such as relu(%x)")
        algorithm = self.scope.value(line.term(PRIMARY)) if line.skip("by") else ""
        kernel = line.take("value").text if line.skip("in") else name.text * line.skip("kernel")
        banded, details, tiling = line.skip("band"), list(line.block), None
        line.finish(has_block=True)
        if details and details[-1].first.text in (k.__name__ for k in get_args(AnyTiling)):
            tiling = self.scope.value((last := details.pop()).term())
            last.finish()
        with blaming(call):
            op, operands = self._op(call, type_, details)
            check_node(op, [x.type for x in operands], type_)
        self.layers = self.layers if self.is_stated else implied_layers(name.text, op, self.layers)
        inputs, self.is_stated = tuple(x.name for x in operands), False
        planned = kernel or None, tiling, banded, self.layers[1:], str(algorithm)
        self.nodes[name.text] = Node(name.text, op, inputs, type_, self.layers[0], *planned)

    def _op(self, call: Term, type_: TensorType, details: list[Line]) -> tuple[ops.Op, list[Node]]:
        given = [
            p for p in call.parts if (p.parts[0] if p.kind == "keyword" else p).kind == "value"
        ]
        operands = [self._known(p.parts[0] if p.parts else p) for p in given]
        rest = [part for part in call.parts if part not in given]
        if call.text == "insert_slices":
            pieces = tuple(self._piece(*pair) for pair in zip(details, operands, strict=True))
            return ops.InsertSlices(type_.shape, pieces, **self.scope.keywords(rest)), operands
        if details:
            scope, roles = self.scope.inside(), [p.text if p.parts else "" for p in given]
            scope.buffers = {n: x.type.logical(n) for n, x in zip(roles, operands, strict=True)}
            if len(scope.buffers) < len(given) or not all(map(is_word, [call.text, *roles])):
                raise GraphError("each operand of a formula needs a name of its own, as in x=%a")
            buffers = tuple(scope.buffers.values())
            with blaming(details[-1].first):
                formula = _formula(details, type_.shape, scope)
            return ops.Compute(call.text, formula, buffers, **scope.keywords(rest)), operands
        if call.text not in ("input", "constant"):
            return self.scope.op(call, rest), operands
        if operands or (call.text == "input" and (rest or type_.layout.block)):
            raise GraphError("it takes no operands, and an input has no blocks")
        if call.text == "input":
            return ops.Input(TensorType(type_.shape, type_.dtype, type_.layout)), []
        cells = [self.scope.value(part) for part in rest if part.kind != "keyword"]
        options = self.scope.keywords(rest[len(cells) :])
        if type_.is_dynamic or bool(cells) != (type_.size == 1):
            raise GraphError("a constant has a fixed shape, and shows its value if it has just one")
        if not cells:
            return Absent(
                TensorType(type_.shape, type_.dtype, Layout.plain(len(type_.shape))), **options
            ), []
        with np.errstate(all="ignore"):
            array = np.array(cells, "float64" if type_.dtype in FLOATS else type_.dtype)
            return ops.Constant(array.astype(type_.dtype).reshape(type_.shape), **options), []

    def _piece(self, line: Line, operand: Node) -> ops.SliceMap:
        at = line.term()
        line.expect("=")
        source = line.term()
        line.finish()
        if (at.kind, source.kind, source.text) != ("list", "subscript", operand.name):
            raise line.first.error("expected [indices] = %operand[axes], for each operand in turn")
        axes = _axes(source, operand.type.shape)
        return ops.SliceMap(axes, tuple(map(self.scope.inside(*axes).index, at.parts)))
