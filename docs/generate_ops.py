"""Writes docs/ops.md from the builder functions and the importers' tables. Run `make docs`.

A function's row shows the first line of its docstring.
"""

import inspect
import textwrap
from pathlib import Path

from tinyconv.frontends.builder import (
    assigning,
    contracting,
    control,
    functions,
    indexing,
    inlining,
    layers,
    logic,
    matrices,
    normalization,
    patches,
    pooling,
    quantizing,
    randomness,
    recurrent,
    reducing,
    resize,
    roi,
    running,
    sampling,
    scattering,
    selecting,
    shapes,
    sizes,
    sorting,
    suppression,
    trigonometry,
)
from tinyconv.frontends.onnx.importer import CONVERTERS as ONNX_OPS
from tinyconv.frontends.pytorch.translation import CONVERTERS as TORCH_OPS

PAGE = Path(__file__).with_name("ops.md")
SECTIONS = {
    "Layers and pools": [layers, pooling, patches],
    "Activations and arithmetic": [functions, trigonometry],
    "Comparisons, booleans and whole numbers": [logic],
    "Reductions, norms and matrix products": [
        reducing,
        sorting,
        normalization,
        matrices,
        contracting,
    ],
    "Random numbers": [randomness],
    "Shapes, indexing and resizing": [shapes, indexing, assigning, scattering, resize, sampling],
    "Regions of interest": [roi],
    "Running sums and recurrent layers": [running, recurrent],
    "Selecting by value": [selecting, suppression],
    "Control flow, and sizes from data": [control, inlining, sizes],
    "Quantising": [quantizing],
}
# The importer puts ops of its own into a trace, which no user calls.
USERS_TORCH_OPS = [name for name in TORCH_OPS if not name.startswith("tinyconv::")]
IMPORTERS = [
    ("From PyTorch", "These ATen ops, and any that torch decomposes into them:", USERS_TORCH_OPS),
    ("From ONNX", "These ops, `Shape`, `Size`, and any that ONNX defines by others:", ONNX_OPS),
]
INTRODUCTION = """\
# Ops

`make docs` generates this page from the code.

Every builder function also takes `name=`. Values have `+ - * / // % ** @ & | ^ ~ << >>`,
comparisons, and NumPy's indexing. `help(tc.conv)` says more about a function's arguments.
`tc.cat` and `tc.clamp` are other names for `tc.concat` and `tc.clip`.
"""


def row(function):
    """Returns a function's row of the table: its signature without `name`, and its summary."""
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "name"
    ]
    call = f"tc.{function.__name__}{inspect.Signature(parameters)}"
    summary = inspect.getdoc(function).splitlines()[0].replace("|", r"\|")  # A bar ends a column.
    return f"| `{call}` | {summary} |"


def public_functions(module):
    """Returns a module's exported functions in the order of their definitions, without aliases."""
    return [
        function
        for name, function in vars(module).items()
        if name in module.__all__ and name == function.__name__
    ]


def listed(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)) + ".", 100)


def page():
    """Returns the text of docs/ops.md."""
    parts = [INTRODUCTION]
    for title, modules in SECTIONS.items():
        lines = [f"## {title}\n", "| Function | What it does |", "|---|---|"]
        for module in modules:
            lines += map(row, public_functions(module))
        parts.append("\n".join(lines) + "\n")
    for title, lead, names in IMPORTERS:
        parts.append(f"## {title}\n\n{lead}\n\n{listed(names)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
