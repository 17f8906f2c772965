"""Writes docs/ops.md from the builder functions and the importers' tables.

make docs
"""

import inspect
import textwrap
from pathlib import Path

from tinyconv.frontends.builder import (
    functions,
    indexing,
    layers,
    logic,
    lookups,
    quantizing,
    recurrent,
    reductions,
    resize,
    sampling,
    shapes,
)
from tinyconv.frontends.onnx.importer import CONVERTERS as ONNX_OPS
from tinyconv.frontends.pytorch.translation import CONVERTERS as TORCH_OPS

PAGE = Path(__file__).with_name("ops.md")
SECTIONS = {
    "Layers and pools": [layers],
    "Activations and arithmetic": [functions],
    "Comparisons, booleans and whole numbers": [logic],
    "Reductions, norms and matrix products": [reductions],
    "Shapes, indexing and resizing": [shapes, indexing, lookups, resize, sampling],
    "Running sums and recurrent layers": [recurrent],
    "Quantising": [quantizing],
}
IMPORTERS = [
    ("From PyTorch", "These ATen ops, and any that torch decomposes into them:", TORCH_OPS),
    ("From ONNX", "These ops, with `Shape`, `Size`, and `If`:", ONNX_OPS),
]
INTRODUCTION = """\
# Ops

`make docs` generates this page from the code.

Every builder function also takes `name=`. Values have `+ - * / // % ** @ & | ^ ~`, comparisons, and
NumPy's indexing.
`tc.cat` and `tc.clamp` are other names for `tc.concat` and `tc.clip`.
"""


def row(function):
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "name"
    ]
    call = f"tc.{function.__name__}{inspect.Signature(parameters)}"
    return f"| `{call}` | {inspect.getdoc(function).splitlines()[0]} |"


def listed(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)) + ".", 100)


def page():
    parts = [INTRODUCTION]
    for title, modules in SECTIONS.items():
        public = (f for m in modules for n, f in vars(m).items() if n in m.__all__)
        own = [f for f in dict.fromkeys(public) if inspect.getmodule(f) in modules]
        parts.append(
            "\n".join([f"## {title}\n", "| Function | Result |", "|---|---|", *map(row, own), ""])
        )
    for title, lead, names in IMPORTERS:
        parts.append(f"## {title}\n\n{lead}\n\n{listed(names)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
