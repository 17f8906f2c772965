"""Groups nodes into kernels, so that the values between them never reach memory.

    %c = direct(%x, %w)                %c = direct(%x, %w)    # in %y
    %s = add(%c, %skip)        ->      %s = add(%c, %skip)    # in %y
    %y = relu(%s)                      %y = relu(%s)

`fuse_epilogues` joins a reduction, the stages of its algorithm and the pointwise ops after it.
`fuse_gathers` then moves what is left, such as a pad, a concat or an activation, into the copy
that reads it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from tinyconv.ir import ops
from tinyconv.ir.contraction import Contraction
from tinyconv.ir.dtypes import ITEM_SIZE
from tinyconv.ir.expr import Load, subexpressions
from tinyconv.ir.graph import Network, Node, make_node
from tinyconv.ir.index import Var, index
from tinyconv.ir.names import Namer
from tinyconv.ir.sizes import size_hint

# Inlining repeats a value for each use, so a kernel's expression has to be kept from exploding.
MOST_EPILOGUE_NODES = 32
LARGEST_GATHER = 256
MOST_RECOMPUTATION = 4


def is_safeguard(node: Node) -> bool:
    return isinstance(node.op, ops.Compute) and node.op.safeguard


def is_reduction(node: Node) -> bool:
    """Whether it is a reduction for the planner to tile. A safeguard's follows a fixed schedule."""
    combines = isinstance(node.op, ops.Compute) and node.op.definition.combine is not None
    return combines and not is_safeguard(node)


def is_staged(node: Node) -> bool:
    return isinstance(node.op, ops.Compute) and node.op.staged


def is_linear_map(node: Node) -> bool:
    return isinstance(node.op, ops.Compute) and bool(node.op.unrolled)


def is_inlined(node: Node) -> bool:
    """Whether a node inside a kernel is a mere part of its reader's expression."""
    has_loops = isinstance(node.op, ops.InsertSlices | ops.Gather | ops.Recurrence)
    return not (is_reduction(node) or is_staged(node) or has_loops)


def roles(node: Node) -> dict[str, str]:
    """The value behind each buffer of the node's formula."""
    return dict(zip(node.op.operand_names(len(node.inputs)), node.inputs, strict=True))


def weight_stages(network: Network, node: Node) -> list[Node]:
    """The stages in which a product's own kernel prepares its weights, the last one first."""
    weight, found = Contraction(network.formula(node)).weight, list[Node]()
    name = weight and roles(node)[weight.buffer.name]
    while name and is_staged(network[name]):
        found.append(network[name])
        name = found[-1].inputs[0] if found[-1].inputs else None
    return found


def _is_pointwise_in(network: Network, reader: Node, name: str) -> bool:
    """Whether each element of `reader` needs just the same element of the value `name`."""
    formula = network.formula(reader)
    used = [role for role, value in roles(reader).items() if value == name and formula.reads(role)]
    if network.is_dynamic and isinstance(reader.op, ops.Elementwise):
        # Sizes that each call finds equal may be written differently.
        same = tuple(map(index, formula.axes))
        return bool(used) and all(formula.reads(role)[0].indices == same for role in used)
    return bool(used) and all(map(formula.is_pointwise_in, used))


def pointwise_operands(network: Network, node: Node) -> list[str]:
    return [name for name in dict.fromkeys(node.inputs) if _is_pointwise_in(network, node, name)]


def _times_read(network: Network, reader: Node, name: str) -> int:
    formula = network.formula(reader)
    return sum(len(formula.reads(role)) for role, value in roles(reader).items() if value == name)


def _give_outputs_a_writer(network: Network) -> Network:
    """Each output is a fresh array, so an input, a constant or a repeat must be copied."""
    nodes, outputs, written = list(network.nodes), [], set()
    new_name = Namer(network.by_name)
    for output in network.outputs:
        node = network[output.value]
        if node.name in written or isinstance(node.op, ops.Input | ops.Constant):
            copy = ops.Elementwise("copy")
            nodes.append(node := make_node(new_name(f"{node.name}.copy"), copy, [node], node.layer))
        written.add(node.name)
        outputs.append(replace(output, value=node.name))
    return Network(tuple(nodes), tuple(outputs))


class _Epilogues:
    """Decides for each node, from the last back, whether it joins the kernel of its readers.

    A *chain* is a set of pointwise nodes that ends in a kernel's result or in one piece of an
    `InsertSlices`. It can start from one node that is not pointwise, whose loops it then adopts.
    """

    def __init__(self, network: Network, ends: Container[str]) -> None:
        self.network, self.ends = network, ends
        self.kernel: dict[str, str] = {}
        self.chain: dict[str, str] = {}
        self.started: set[str] = set()
        self.copies: dict[str, int] = {}
        self.sizes: Counter[str] = Counter()

    def place(self, node: Node) -> None:
        readers = self.network.readers(node)
        if node.name not in self.ends and self.joins(node, readers):
            self.kernel[node.name] = self.kernel[readers[0].name]
        else:
            self.kernel[node.name] = node.name
            self.start_chain(node)

    def start_chain(self, node: Node) -> None:
        if is_inlined(node):
            self.chain[node.name], self.copies[node.name] = node.name, 1

    def joins(self, node: Node, readers: list[Node]) -> bool:
        if isinstance(node.op, ops.Recurrence):
            return False
        if is_staged(node) or is_linear_map(readers[0]):
            return True
        if [type(reader.op) for reader in readers] == [ops.InsertSlices]:
            self.start_chain(node)
            return True
        chain, *others = {self.chain.get(reader.name) for reader in readers}
        if chain is None or others:
            return False
        if not all(_is_pointwise_in(self.network, reader, node.name) for reader in readers):
            return False
        if not is_inlined(node):
            is_first = chain not in self.started
            self.started.add(chain)
            return is_first
        copies = sum(self.copies[r.name] * _times_read(self.network, r, node.name) for r in readers)
        if self.sizes[chain] + copies > MOST_EPILOGUE_NODES or not pointwise_operands(
            self.network, node
        ):
            return False
        self.chain[node.name], self.copies[node.name] = chain, copies
        self.sizes[chain] += copies
        return True


def _group(network: Network, ends: Container[str]) -> dict[str, str]:
    groups, formed = _Epilogues(network, ends), network.row_kernels
    for node in reversed(network.nodes):
        if node.kernel and node.kernel in formed:
            groups.kernel[node.name] = node.kernel
        elif not isinstance(node.op, ops.Input | ops.Constant):
            groups.place(node)
    return groups.kernel


def _narrower(network: Network, sums: Node) -> Iterator[str]:
    """Where two sums meet, one must be stored. This is the first smaller form of it, if any."""
    node = sums
    while network.is_private(node) and is_inlined(reader := network.readers(node)[0]):
        if not _is_pointwise_in(network, reader, node.name):
            return
        if ITEM_SIZE[(node := reader).type.dtype] < ITEM_SIZE[sums.type.dtype]:
            yield node.name
            return


def fuse_epilogues(network: Network) -> Network:
    network = _give_outputs_a_writer(network)
    kernels = _group(network, network.results)
    bare = (n for n in network.nodes if kernels.get(n.name) == n.name and n.type.dtype == "int32")
    if ends := {name for node in bare for name in _narrower(network, node)}:
        kernels = _group(network, network.results | ends)
    nodes = (replace(node, kernel=kernels.get(node.name)) for node in network.nodes)
    return replace(network, nodes=tuple(nodes))


def inlined_size(network: Network, node: Node, sizes: dict[str, int]) -> int:
    """Roughly how large the node's expression is, given that of the operands inlined into it."""
    size, operands = 1, roles(node)
    for part in subexpressions(network.formula(node).value):
        if isinstance(part, Load):
            # Each division repeats its dividend, in every index that is substituted into it.
            divisions = sum(type(atom) is not Var for i in part.indices for atom, _ in i.terms)
            size += sizes.get(operands[part.buffer.name], 0) * (1 + divisions)
        size += 1
    return size


def _row_kernel_for(network: Network, node: Node, size: int, rows: set[str]) -> str | None:
    """The one among `rows`, if any, that alone reads a node and can afford to compute it."""
    readers = network.readers(node)
    kernel, *others = {reader.kernel for reader in readers} or {None}
    if others or kernel not in rows or node.name in network.results:
        return None
    cells = max(
        size_hint(operand.type.size) for reader in readers for operand in network.operands(reader)
    )
    is_view = isinstance(network.formula(node).value, Load) and len(network.kernels[node.name]) == 1
    small = (
        size * sum(_times_read(network, reader, node.name) for reader in readers) <= LARGEST_GATHER
    )
    return (
        kernel
        if small and (is_view or cells <= MOST_RECOMPUTATION * size_hint(node.type.size))
        else None
    )


def fuse_gathers(network: Network, into_rows: bool = True, into_copies: bool = True) -> Network:
    is_plain = {name: all(map(is_inlined, nodes)) for name, nodes in network.kernels.items()}
    merged: dict[str, str] = {}
    sizes: dict[str, int] = {}  # of each inlined node's whole expression
    rows = network.row_kernels if into_rows else set()

    for node in network.nodes:
        if not (node.kernel and is_plain[node.kernel] and node.type.size):
            continue
        size = inlined_size(network, node, sizes)
        if node.kernel != node.name:
            sizes[node.name] = size
        elif kernel := _row_kernel_for(network, node, size, rows):
            merged[node.name] = kernel
        elif network.is_private(node):
            (reader,) = network.readers(node)
            repeats = size_hint(reader.type.size) > MOST_RECOMPUTATION * size_hint(node.type.size)
            if (
                reader.kernel
                and (is_plain[reader.kernel] or (into_copies and is_staged(reader)))
                and size * _times_read(network, reader, node.name) <= LARGEST_GATHER
                and (isinstance(reader.op, ops.Concat) or not repeats)
            ):
                merged[node.name], sizes[node.name] = reader.kernel, size
    return merge_kernels(network, merged)


def merge_kernels(network: Network, into: Mapping[str, str]) -> Network:
    """Make some kernels part of later ones. `into` lists them in the order of the network."""
    final: dict[str, str] = {}
    for name, reader in reversed(list(into.items())):
        final[name] = final.get(reader, reader)
    nodes = (replace(n, kernel=final[n.kernel]) if n.kernel in final else n for n in network.nodes)
    return replace(network, nodes=tuple(nodes))
