"""Compares a compiled program with torch in float64."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tinyconv.errors import InputError, UnsupportedError
from tinyconv.frontends.arguments import real_array
from tinyconv.ir import ops
from tinyconv.ir.evaluate import Array
from tinyconv.ir.expr import DType
from tinyconv.ir.graph import Network

if TYPE_CHECKING:
    from tinyconv.program import Program

ONE_OP_BOUND, NETWORK_BOUND, FLOAT64_BOUND = 2e-5, 1e-4, 1e-12
TIMES_TORCH_ERROR = 10
NEGLIGIBLE = 1e-10

Reference = Callable[[Sequence[Any], DType], Sequence[Any]]


@dataclass(frozen=True)
class OutputComparison:
    name: str
    error: float
    bound: float
    remark: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.bound


@dataclass(frozen=True)
class Comparison:
    """True if every output is within its bound."""

    reference: str
    outputs: tuple[OutputComparison, ...]

    @property
    def ok(self) -> bool:
        return all(output.ok for output in self.outputs)

    @property
    def error(self) -> float:
        return max(output.error for output in self.outputs)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{'matches' if self.ok else 'DIFFERS from'} {self.reference}"]
        for output in self.outputs:
            verdict = "within" if output.ok else "over"
            figures = f"error {output.error:.1e}, {verdict} the bound of {output.bound:.1e}"
            lines.append(f"  {output.name}: {output.remark or figures}")
        return "\n".join(lines)


def relative_error(got: Array, want: Array) -> float:
    """The largest difference over the largest magnitude. NaNs and infinities must coincide."""
    finite = np.isfinite(want)
    if got.shape != want.shape or not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    difference = np.abs(got[finite].astype(np.float64) - want[finite]).max(initial=0)
    scale = np.abs(want[finite]).max(initial=0)
    return (
        math.inf
        if np.isnan(difference)
        else float(difference / (scale if scale >= NEGLIGIBLE else 1))
    )


def _call_reference(reference: Any, inputs: Sequence[Any], dtype: DType) -> Sequence[Any]:
    import torch
    from torch.utils import _pytree as pytree

    wide = getattr(torch, dtype)
    with torch.no_grad():
        try:
            model = (
                copy.deepcopy(reference).to(wide)
                if isinstance(reference, torch.nn.Module)
                else reference
            )
            results = model(*(x.to(wide, copy=True) for x in inputs))
        except RuntimeError:
            # It is tied to its own dtype, by weights that it closes over or by a cast.
            results = reference(*(x.clone() for x in inputs))
    return pytree.tree_leaves(results)


def _bound(network: Network, dtype: DType) -> float:
    if dtype == "float64" and all(node.type.dtype == dtype for node in network.nodes):
        return FLOAT64_BOUND
    layers = {n.layer for n in network.nodes if not isinstance(n.op, ops.Input | ops.Constant)}
    return ONE_OP_BOUND if len(layers) <= 1 else NETWORK_BOUND


def compare(program: Program, *arrays: Any, reference: Any = None) -> Comparison:
    """Run `program` and a reference on the same inputs, which are seeded random ones by default.

    `reference` is a torch module or a function of tensors. Without one, it is the module that the
    graph was imported from, or else the graph as built, evaluated with `torch.nn.functional`.
    A graph from ONNX is compared both with that and with ONNX Runtime, if it is installed.
    """
    import torch

    from tinyconv.tools.reference import run_with_torch

    network, origin = program.ir("graph"), None if reference is not None else program.origin
    assert isinstance(network, Network)
    run: Reference = partial(run_with_torch, network)
    name = "torch.nn.functional in float64"
    if reference is not None:
        run = partial(_call_reference, reference)
        name = f"the reference {getattr(reference, '__name__', type(reference).__name__)}"
    elif origin and origin.is_exact:
        run, name = origin.run, f"{origin.description} in float64"

    rng = np.random.default_rng(0)
    arrays = arrays or tuple(rng.normal(size=port.shape) for port in program.inputs)
    results = program.run_flat(*arrays)
    pairs = zip(program.in_order(arrays, {}), program.inputs, strict=True)
    inputs = [torch.from_numpy(np.array(real_array(a), port.dtype, order="C")) for a, port in pairs]
    wanted = [real_array(result) for result in run(inputs, "float64")]
    if len(wanted) != len(results):
        raise InputError(
            f"{name} gives {len(wanted)} results, but the program gives {len(results)}"
        )
    in_float32 = cache(lambda: run(inputs, "float32"))

    def judge(number: int, want: Array, suffix: str = "") -> OutputComparison:
        port, got = program.outputs[number], results[number]
        error, bound = relative_error(got, want), _bound(network, port.dtype)
        if bound != FLOAT64_BOUND and error > bound:
            torch_error = relative_error(real_array(in_float32()[number]), wanted[number])
            if math.isfinite(torch_error):
                bound = max(bound, TIMES_TORCH_ERROR * torch_error)
        remark = "" if got.shape == want.shape else f"shape {got.shape}, not {want.shape}"
        return OutputComparison(port.name + suffix, error, bound, remark)

    outputs = [judge(number, want) for number, want in enumerate(wanted)]
    if origin and not origin.is_exact:
        try:
            others = enumerate(origin.run(inputs, "float32"))
        except UnsupportedError as error:
            name += f" ({origin.description} refused the model: {error})"
        else:
            outputs += [judge(n, want, f", against {origin.description}") for n, want in others]
            name += f" and {origin.description}"
    return Comparison(name, tuple(outputs))
