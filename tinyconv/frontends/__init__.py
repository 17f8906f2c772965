"""Ways to make a graph: builder functions and importers."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tinyconv.errors import UnsupportedError


def onnx_importer() -> Any:
    """The module `onnx.importer`, which needs an optional package."""
    if find_spec("onnx") is None:
        raise UnsupportedError("reading ONNX needs the onnx package; install the `onnx` extra")
    return import_module("tinyconv.frontends.onnx.importer")
