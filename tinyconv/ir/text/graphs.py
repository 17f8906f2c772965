"""Parses the text of a graph, at any stage, into a `Network`. It is the inverse of `printing.py`.

    h = size(typical=9)                                declares a dynamic dimension
    %x: f32[4, 2, h] = input()                         a node: its name, type, op and operands
    %y: f32[4, h] = sum(x=%x) kernel                   a node that the planner has annotated
        [n, w] += x[n, c, w] for c < 2                 its formula, indented under it
    output y = %y

Each region of a node is a block under it, with the name of its field, that ends in `yield`.

`GraphReader._statement` has the other statements. Each node is checked as it is read, so that an
error points at its line.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from tinyconv.errors import CompilerError, GraphError
from tinyconv.ir import ops
from tinyconv.ir.bounds import check_node
from tinyconv.ir.dtypes import FLOATS, Combiner
from tinyconv.ir.formula import Axes, Formula, total
from tinyconv.ir.graph import Network, Node, Output, Region, Result
from tinyconv.ir.index import Var
from tinyconv.ir.ops.base import Absent
from tinyconv.ir.sizes import Symbol
from tinyconv.ir.text.printing import implied_layers
from tinyconv.ir.text.reading import Namespace
from tinyconv.ir.text.statements import block_of, is_word, read_message
from tinyconv.ir.text.syntax import PRIMARY, Line, Term, blaming
from tinyconv.ir.tiling import AnyTiling
from tinyconv.ir.types import Layout, Shape, TensorType
from tinyconv.ir.verify import verify_network
from tinyconv.ir.verify_loops import verify_expr

_SIZE_FUNCTIONS = ("min", "max", "floor", "float32", "float64")  # In a shape, these are no symbols.
_TILING_NAMES = [kind.__name__ for kind in get_args(AnyTiling)]


class GraphReader:
    """Reads one graph. `read` returns its network.

    What a `Graph` has beside its network is left in `assumptions`, `state`, `writes` and
    `against_gradients`, for `tc.parse` to collect.
    """

    def __init__(self, outer: GraphReader | None = None) -> None:
        """`outer` reads the graph around this one, if this is a region's."""
        self.scope: Namespace = outer.scope.inside() if outer else Namespace()
        self._places: dict[str, Term] = outer._places if outer else {}  # of the nodes, by name
        self.nodes: dict[str, Node] = {}
        self.outputs: dict[str, Output] = {}
        self.assumptions: list[tuple[int, str]] = []  # each shape constraint's slack and reason
        self.state: dict[str, str] = {}  # from a carried value to its next value, or to ""
        self.writes: dict[str, str] = {}  # from an output to the input that it overwrites
        self.against_gradients = ""  # why `tc.grad` refuses the graph, if it does
        self._previous_layers: tuple[str, ...] = ()  # those of the last node
        self._stated_layers: tuple[str, ...] = ()  # from a `layer` line, for the next node

    def read(self, lines: Sequence[Line]) -> Network:
        """Returns the verified network that these top-level statements describe."""
        self._read_all(lines, self._statement)
        network = Network(tuple(self.nodes.values()), tuple(self.outputs.values()))
        with blaming(lines[-1].first):
            try:
                verify_network(network)
            except CompilerError as error:
                place = self._places.get(getattr(error, "node", ""), lines[-1].first)
                raise place.error(str(error)) from None
        return network

    def _read_all(self, lines: Sequence[Line], read: Callable[[Line], None]) -> None:
        for line in lines:
            with blaming(line.first):
                read(line)
        # `in %y` refers to a later node, so it can only be checked now.
        for line in lines:
            if line.first.kind == "value":
                self._check_kernel(line.first)

    def _region(self, head: Line) -> Region:
        """Reads a region, from the colon after its name."""
        *lines, last = block_of(head)
        self._read_all(lines, self._statement_of_region)
        last.expect("yield")
        outputs = []
        if last.next.kind != "end":
            outputs = last.several(lambda: self._defined_node(last.take("value")).name)
        last.finish()
        # Its constraints are those that it states. Compiling adds any that its nodes need.
        return replace(Region.of(self.nodes.values(), outputs), constraints=tuple(self.assumptions))

    def _statement_of_region(self, line: Line) -> None:
        if line.first.kind != "value" and not (line.sees("layer") or line.sees("assert")):
            raise line.unexpected("a %value, a layer or an assert, and last of all yield")
        self._statement(line)

    def _check_kernel(self, name: Term) -> None:
        """Checks that the node which this one is fused into is marked `kernel`."""
        kernel = self.nodes[name.text].kernel
        if kernel and (kernel not in self.nodes or self.nodes[kernel].kernel != kernel):
            raise name.error(f"%{kernel} is no kernel")

    def _defined_node(self, term: Term) -> Node:
        """Returns the node that a `%name` refers to."""
        if term.kind != "value" or term.text not in self.nodes:
            raise term.error(f"{term.text!r} is no value that a line above defines")
        return self.nodes[term.text]

    def _statement(self, line: Line) -> None:
        """Reads one top-level statement, by its first token."""
        if line.first.kind == "value":
            self._node(line)
            return
        if self.scope.declare(line):
            return
        if line.skip("layer"):
            self._stated_layers = tuple(line.several(lambda: line.take("value").text))
        elif line.skip("assert"):
            self._assertion(line)
        elif line.skip("carry"):
            self._carry(line)
        elif line.skip("write"):
            self._write(line)
        elif line.skip("nondifferentiable"):
            self.against_gradients = str(self.scope.value(line.term()))
        elif line.skip("output"):
            self._output(line)
        else:
            raise line.unexpected("a %value, a layer, a size or an output")
        line.finish()

    def _assertion(self, line: Line) -> None:
        """Reads the rest of `assert h >= 4, 'reason'`, a shape constraint."""
        (condition,) = self.scope.guard(line.term())
        line.expect(",")
        self.assumptions.append((condition.slack.constant, read_message(line, self.scope)))

    def _carry(self, line: Line) -> None:
        """Reads the rest of `carry %state = %next`, or of `carry %state` with no next value."""
        name = line.take("value")
        self.state[name.text] = ""
        if line.skip("="):
            initial = self._defined_node(name)
            following = self._defined_node(line.take("value"))
            is_constant = isinstance(initial.op, ops.Constant | ops.Expand)
            if not is_constant or not _same_shape_and_dtype(initial, following):
                raise name.error("state starts as a constant, and keeps its shape and dtype")
            self.state[name.text] = following.name

    def _write(self, line: Line) -> None:
        """Reads the rest of `write %input = 'output'`: a call copies that output to the input."""
        target = self._defined_node(line.take("value"))
        line.expect("=")
        term = line.term()
        output = self.outputs.get(str(self.scope.value(term)))
        if output is None or not isinstance(target.op, ops.Input):
            raise term.error("expected write %input = 'output', after that output")
        source = self.nodes[output.value]
        if not _same_shape_and_dtype(target, source) or output.layout != target.type.layout:
            raise term.error("a written input keeps its shape, dtype and layout")
        self.writes[output.name] = target.name

    def _output(self, line: Line) -> None:
        """Reads the rest of `output y = %y`, which may end with a layout: `as NHWC`."""
        name = line.take("name", "quoted")
        line.expect("=")
        node = self._defined_node(line.take("value"))
        if name.text in self.outputs:
            raise name.error("another output has this name")
        line.skip("as")
        layout = self.scope.layout(line, len(node.type.shape))
        if layout.block:
            raise name.error("an output cannot have a blocked layout")
        self.outputs[name.text] = Output(name.text, node.name, layout)

    def _node(self, line: Line) -> None:
        """Reads a node and the block under it. What is in square brackets here is optional:

        %name: TYPE = op(OPERANDS, ATTRIBUTES) [by 'algorithm'] [kernel | in %name] [fused_tile]
            [a formula, a line for each inserted slice, or regions]
            [a tiling]
        """
        name = line.take("value")
        line.expect(":")
        if name.text in self.nodes or not name.text:
            raise name.error("this name is taken")
        self._places[name.text] = name
        if any(token.text == "input" for token in line.tokens):
            self._declare_dimensions(line)
        type_ = self.scope.type(line)
        line.expect("=")
        call = line.term(PRIMARY)
        if call.kind != "call":
            raise call.error("expected an op and its operands, such as relu(%x)")

        algorithm = str(self.scope.value(line.term(PRIMARY))) if line.skip("by") else ""
        kernel = None
        if line.skip("in"):
            kernel = line.take("value").text or None
        elif line.skip("kernel"):
            kernel = name.text
        is_fused_tile = line.skip("fused_tile")
        line.finish(has_block=True)

        body = list(line.block)
        tiling = None
        if body and body[-1].first.text in _TILING_NAMES:
            tiling_line = body.pop()
            tiling = self.scope.value(tiling_line.term())
            tiling_line.finish()
        with blaming(call):
            op, operands = self._op(call, type_, body)
            check_node(op, [operand.type for operand in operands], type_)

        layers = self._stated_layers or implied_layers(name.text, op, self._previous_layers)
        self._previous_layers = layers
        self._stated_layers = ()
        self.nodes[name.text] = Node(
            name.text,
            op,
            tuple(operand.name for operand in operands),
            type_,
            layer=layers[0],
            kernel=kernel,
            tiling=tiling,
            is_fused_tile=is_fused_tile,
            folded=layers[1:],
            algorithm=algorithm,
        )

    def _declare_dimensions(self, line: Line) -> None:
        """Declares the new names in an input's shape, which need no `size(...)` line."""
        start = line.cursor + 2  # The cursor is at the dtype, and a bracket follows that.
        end = [token.text for token in line.tokens].index("]")
        for token in line.tokens[start:end]:
            if token.kind in ("name", "quoted") and token.text not in _SIZE_FUNCTIONS:
                self.scope.sizes.setdefault(token.text, Symbol(token.text))

    def _op(self, call: Term, type_: TensorType, body: list[Line]) -> tuple[ops.Op, list[Node]]:
        """Returns a node's op and its operands, from its call and the lines under it."""
        operands = []
        roles = []  # the x of x=%a, by which a formula refers to the operand
        attributes = []
        for argument in call.parts:
            is_named = argument.kind == "keyword"
            term = argument.parts[0] if is_named else argument
            if term.kind == "value":
                operands.append(self._defined_node(term))
                roles.append(argument.text if is_named else "")
            else:
                attributes.append(argument)

        if call.text == "insert_slices":
            slices = tuple(self._slice(*pair) for pair in zip(body, operands, strict=True))
            options = self.scope.keywords(attributes)
            return ops.InsertSlices(type_.shape, slices, **options), operands
        if call.text == "result" and not body:
            options = self.scope.keywords(attributes)
            return Result(to=type_.shape, dtype=type_.dtype, **options), operands
        if body and all(line.tokens[1].text == ":" for line in body):
            regions = {line.take("name").text: GraphReader(self)._region(line) for line in body}
            return self.scope.op(call, attributes, **regions), operands
        if body:
            # With a formula, the op's name is only a label.
            if len(set(roles)) < len(roles) or not all(map(is_word, [call.text, *roles])):
                raise GraphError("each operand of a formula needs a name of its own, as in x=%a")
            buffers = tuple(x.type.logical(role) for role, x in zip(roles, operands, strict=True))
            scope = self.scope.inside()
            scope.buffers = {buffer.name: buffer for buffer in buffers}
            with blaming(body[-1].first):
                formula = _read_formula(body, type_.shape, scope)
            return ops.Compute(call.text, formula, buffers, **scope.keywords(attributes)), operands
        if call.text == "input":
            if operands or attributes or type_.layout.block:
                raise GraphError("an input takes no arguments, and cannot have a blocked layout")
            return ops.Input(TensorType(type_.shape, type_.dtype, type_.layout)), []
        if call.text == "constant":
            if operands:
                raise GraphError("a constant takes no operands")
            return self._constant(type_, attributes), []
        return self.scope.op(call, attributes), operands

    def _constant(self, type_: TensorType, attributes: list[Term]) -> ops.Op:
        """Returns the op of `constant(2.0)`, or a placeholder for the array of `constant()`.

        Text holds no array of several elements. `tc.parse` fills those in from its `constants`.
        """
        elements = [self.scope.value(term) for term in attributes if term.kind != "keyword"]
        options: dict[str, Any] = self.scope.keywords(attributes[len(elements) :])
        if type_.is_dynamic or bool(elements) != (type_.size == 1):
            raise GraphError("a constant has a fixed shape, and shows its value if it has just one")
        if not elements:
            plain = TensorType(type_.shape, type_.dtype, Layout.plain(len(type_.shape)))
            return Absent(plain, **options)
        with np.errstate(all="ignore"):
            array = np.array(elements, "float64" if type_.dtype in FLOATS else type_.dtype)
            return ops.Constant(array.astype(type_.dtype).reshape(type_.shape), **options)

    def _slice(self, line: Line, operand: Node) -> ops.SliceMap:
        """Reads `[n, c + 8] = %a[n, c]`, which says where `insert_slices` puts an operand."""
        target = line.term()
        line.expect("=")
        source = line.term()
        line.finish()
        if target.kind != "list" or source.kind != "subscript" or source.text != operand.name:
            raise line.first.error("expected [indices] = %operand[axes], for each operand in turn")
        axes = _read_axes(source, operand.type.shape)
        return ops.SliceMap(axes, tuple(map(self.scope.inside(*axes).index, target.parts)))


def _same_shape_and_dtype(first: Node, second: Node) -> bool:
    return first.type.shape == second.type.shape and first.type.dtype == second.type.dtype


def read_combiner(line: Line) -> Combiner | None:
    """Reads `=`, `+=`, `*=` or `max=`, and returns how it reduces, if it does."""
    if line.skip("+="):
        return "add"
    if line.skip("*="):
        return "mul"
    if line.skip("max", "="):
        return "max"
    line.expect("=")
    return None


def _read_axes(term: Term, shape: Shape) -> Axes:
    """Returns a variable for each name in `[n, c, w]`, with its extent from `shape`."""
    # The printer adds a prime to an axis that has the name of a size.
    names = [part.text.removesuffix("'") for part in term.parts if part.kind == "name"]
    is_one_each = len(set(names)) == len(term.parts) == len(shape)
    if not is_one_each or not all(map(is_word, names)):
        raise term.error(f"expected a name of its own for each of the {len(shape)} axes")
    return tuple(map(Var, names, shape))


def _read_reduction_axis(line: Line, scope: Namespace) -> Var:
    """Reads `k < 3`."""
    name = line.take("name")
    line.expect("<")
    extent = scope.size(line.term(), 1)
    (axis,) = _read_axes(name._replace(parts=[name]), (extent,))
    return axis


def _read_formula(lines: Sequence[Line], shape: Shape, scope: Namespace) -> Formula:
    """Reads any `let` lines, and then `[AXES] += VALUE for REDUCTION AXES then EPILOGUE`."""
    *lets, line = lines
    # The lets and the value use the axes, so they get their meaning only once all axes are known.
    axes = _read_axes(line.term(), shape)
    combine = read_combiner(line)
    value = line.term()
    over: Axes = ()
    if combine and line.skip("for"):
        over = tuple(line.several(lambda: _read_reduction_axis(line, scope)))
    if len({axis.name for axis in axes + over}) < len(axes + over):
        raise line.first.error("two axes have one name")

    inner = scope.inside(*axes, *over)
    for let in lets:
        with blaming(let.first):
            if not inner.declare(let):
                raise let.unexpected("a let")
    inner.weigh(value)  # This refuses a value that its lets make too large.
    formula = Formula(axes, inner.expr(value), over, combine)
    verify_expr(formula.value, frozenset(inner.buffers.values()), frozenset(axes + over))
    if combine and line.skip("then"):
        inner.buffers["total"] = total(formula.value.dtype).buffer
        formula = replace(formula, finish=inner.expr(line.term()))
    line.finish()
    return formula
